#include "torch_tpu/csrc/graph/pending.h"

#include <torch/csrc/autograd/graph_task.h>

#include <array>
#include <deque>

#include "torch_tpu/csrc/graph/capture.h"
#include "torch_tpu/csrc/graph/cuts.h"

namespace torch_tpu {
namespace {

constexpr size_t kMaxPendingNodes = 1 << 15;
constexpr int64_t kMaxPinnedBytes = int64_t{1} << 30;

struct Pending {
  Nodes nodes;                           // Under the graph's lock.
  std::atomic<size_t> size = 0;          // Of `nodes`.
  std::atomic<size_t> backward_end = 0;  // One past the last node that autograd recorded.
  std::atomic<int64_t> pinned_bytes = 0;
  std::atomic<bool> accumulating = false;
  // Under the launch lock: cut but not yet launched. A launch that Ctrl-C interrupts stays here for the next one.
  std::deque<Nodes> backlog;
};

// Never destroyed: tensors outlive static destructors, and work that is pending at exit is simply dropped.
Pending& PendingOf(c10::DeviceIndex device) {
  static auto* all = new std::array<Pending, kMaxDevices>;
  return all->at(device);
}

SpinLock graph_lock;
std::atomic<EagerMode> eager_mode = EagerMode::kFused;

// Keeps launches in order. Its holder takes the GIL, so a thread never waits for it while holding the GIL.
class LaunchLock {
 public:
  LaunchLock() : runtime(GetRuntime()) {
    Capture::Refuse("a host read");
    TORCH_CHECK(!held_, "The tpu device was read from a signal handler or a finalizer that interrupted a launch.");
    if (!mutex_.try_lock()) runtime.WithoutGil([] { mutex_.lock(); });
    held_ = true;
  }
  ~LaunchLock() {
    held_ = false;
    mutex_.unlock();
  }
  LaunchLock(const LaunchLock&) = delete;
  LaunchLock& operator=(const LaunchLock&) = delete;

  static bool Held() { return held_; }

  Runtime& runtime;

 private:
  static inline std::mutex mutex_;
  static inline thread_local bool held_ = false;
};

// Moves the nodes before the last of `ends` out of `nodes`, a part an end.
std::vector<Nodes> TakeParts(Nodes& nodes, const std::vector<size_t>& ends) {
  std::vector<Nodes> parts;
  if (ends.size() == 1 && ends[0] == nodes.size()) {
    parts.push_back(std::exchange(nodes, {}));
    nodes.reserve(parts[0].size());  // The next graph is most likely as long, and nodes are slow to move.
    return parts;
  }
  auto begin = nodes.begin();
  for (const size_t position : ends) {
    const auto end = nodes.begin() + static_cast<ptrdiff_t>(position);
    parts.emplace_back(std::make_move_iterator(begin), std::make_move_iterator(end));
    begin = end;
  }
  nodes.erase(nodes.begin(), begin);
  return parts;
}

void LaunchBacklog(c10::DeviceIndex device, Runtime& runtime) {
  std::deque<Nodes>& backlog = PendingOf(device).backlog;
  while (!backlog.empty()) {
    Nodes& nodes = backlog.front();
    DropLostNodes(nodes);
    Graph graph(device, nodes);
    try {
      if (!nodes.empty()) runtime.Run(graph);
    } catch (...) {
      if (graph.done) backlog.pop_front();
      throw;
    }
    if (graph.done || nodes.empty()) {
      backlog.pop_front();
    } else if (!graph.splits.empty()) {
      graph.splits.push_back(nodes.size());
      std::vector<Nodes> parts = TakeParts(nodes, graph.splits);
      backlog.pop_front();
      backlog.insert(backlog.begin(), std::make_move_iterator(parts.begin()), std::make_move_iterator(parts.end()));
    }
  }
}

// Launches the parts of the pending graph whose ends `choose` gives.
void Cut(c10::DeviceIndex device, const LaunchLock& lock, c10::function_ref<std::vector<size_t>(Pending&)> choose) {
  Pending& pending = PendingOf(device);
  {
    const std::lock_guard guard(GraphLock());
    const std::vector<size_t> ends = choose(pending);
    if (!ends.empty()) {
      for (Nodes& part : TakeParts(pending.nodes, ends)) pending.backlog.push_back(std::move(part));
      pending.size = pending.nodes.size();
      pending.backward_end -= std::min(pending.backward_end.load(), ends.back());
      pending.pinned_bytes = 0;
    }
  }
  LaunchBacklog(device, lock.runtime);
}

std::vector<size_t> Everything(Pending& pending) {
  std::vector<size_t> ends = CutsOfFinishedRun(pending.nodes);
  ends.push_back(pending.nodes.size());
  return ends;
}

}  // namespace

EagerMode GetEagerMode() { return eager_mode; }
void SetEagerMode(EagerMode mode) { eager_mode = mode; }

SpinLock& GraphLock() { return graph_lock; }

void Append(c10::DeviceIndex device, Node&& node) {
  if (Capture* capture = Capture::Current()) {
    node.recomputed = capture->recomputing;
    capture->nodes.push_back(std::move(node));
    return;
  }
  Pending& pending = PendingOf(device);
  pending.nodes.push_back(std::move(node));
  pending.size.store(pending.nodes.size(), std::memory_order_relaxed);
  if (torch::autograd::get_current_graph_task_id() != -1) {
    pending.nodes.back().recomputed = c10::GradMode::is_enabled();
    pending.backward_end.store(pending.nodes.size(), std::memory_order_relaxed);
  }
}

void FinishOp(c10::DeviceIndex device) {
  const Pending& pending = PendingOf(device);
  const EagerMode mode = eager_mode;
  const bool may_wait =
      mode == EagerMode::kFused && pending.pinned_bytes <= kMaxPinnedBytes && pending.size < kMaxPendingNodes;
  if (may_wait || Capture::Current() != nullptr || LaunchLock::Held()) return;
  if (mode == EagerMode::kBlocking) {
    Synchronize(device);
  } else if (mode == EagerMode::kOpByOp || pending.pinned_bytes > kMaxPinnedBytes) {
    Flush(device);
  } else {
    Cut(device, LaunchLock(), [](Pending& now) {
      return now.nodes.size() >= kMaxPendingNodes ? CutsOfGrowingRun(now.nodes) : std::vector<size_t>{};
    });
  }
}

void NoteForward(c10::DeviceIndex device) {
  Pending& pending = PendingOf(device);
  if (pending.backward_end == 0) return;
  pending.accumulating = true;
  FlushBackward(device);
}

bool TakeAccumulating(c10::DeviceIndex device) { return PendingOf(device).accumulating.exchange(false); }

void FlushBackward(c10::DeviceIndex device) {
  Cut(device, LaunchLock(), [](Pending& now) {
    return now.backward_end > 0 ? std::vector<size_t>{now.backward_end} : std::vector<size_t>{};
  });
}

void NotePinned(c10::DeviceIndex device, int64_t nbytes) { PendingOf(device).pinned_bytes += nbytes; }

void Flush(c10::DeviceIndex device) { Cut(device, LaunchLock(), Everything); }

void Synchronize(c10::DeviceIndex device, c10::function_ref<void(Runtime&)> read) {
  const LaunchLock lock;
  Cut(device, lock, Everything);
  lock.runtime.Wait();
  if (read) read(lock.runtime);
}

}  // namespace torch_tpu
