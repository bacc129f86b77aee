#include "torch_tpu/csrc/graph/cuts.h"

#include <limits>

namespace torch_tpu {
namespace {

constexpr size_t kChunkNodes = 256;  // Enough to hide the cost of a launch, and quick to compile.
constexpr size_t kLongRun = 2048;
constexpr size_t kTightLoopTurns = 128;  // More than any model has layers, so a forward pass stays whole.
constexpr size_t kWindow = 32;

uint64_t Symbol(const Nodes& nodes, size_t i) { return nodes[i].signature->shapes.low; }

struct Loop {
  size_t begin = 0;
  size_t end = 0;
  size_t period = 1;

  size_t turns() const { return (end - begin) / period; }
};

// The loop that spans the middle half of the nodes, found by the prefix function; or one of no turns.
Loop FindLoop(const Nodes& nodes) {
  const size_t start = nodes.size() / 4;
  const size_t length = nodes.size() / 2;
  std::vector<size_t> border(length, 0);
  for (size_t i = 1; i < length; ++i) {
    size_t k = border[i - 1];
    while (k > 0 && Symbol(nodes, start + i) != Symbol(nodes, start + k)) k = border[k - 1];
    border[i] = k + (Symbol(nodes, start + i) == Symbol(nodes, start + k) ? 1 : 0);
  }
  Loop loop{start, start + length, length - border.back()};
  if (loop.turns() < 2) return {};
  while (loop.begin > 0 && Symbol(nodes, loop.begin - 1) == Symbol(nodes, loop.begin - 1 + loop.period)) --loop.begin;
  while (loop.end < nodes.size() && Symbol(nodes, loop.end) == Symbol(nodes, loop.end - loop.period)) ++loop.end;
  return loop;
}

std::vector<size_t> Chunks(const Loop& loop) {
  const size_t chunk = (kChunkNodes + loop.period - 1) / loop.period * loop.period;
  std::vector<size_t> cuts;
  for (size_t at = loop.begin; at < loop.end; at += chunk) {
    if (at > 0) cuts.push_back(at);
  }
  return cuts;
}

// The position whose preceding nodes have the least hash: the same place in each turn of a very long loop.
size_t Landmark(const Nodes& nodes) {
  size_t best = nodes.size();
  uint64_t least = std::numeric_limits<uint64_t>::max();
  for (size_t at = kChunkNodes; at < nodes.size(); ++at) {
    Hash window;
    for (size_t i = at - kWindow; i < at; ++i) window.Add(Symbol(nodes, i));
    if (window.low <= least) {
      least = window.low;
      best = at;
    }
  }
  return best;
}

}  // namespace

std::vector<size_t> CutsOfFinishedRun(const Nodes& nodes) {
  if (nodes.size() < kLongRun) return {};
  const Loop loop = FindLoop(nodes);
  return loop.turns() >= kTightLoopTurns ? Chunks(loop) : std::vector<size_t>{};
}

std::vector<size_t> CutsOfGrowingRun(const Nodes& nodes) {
  const Loop loop = FindLoop(nodes);
  return loop.turns() > 0 ? Chunks(loop) : std::vector<size_t>{Landmark(nodes)};
}

}  // namespace torch_tpu
