#include "torch_tpu/csrc/graph/graph.h"

#include <c10/util/intrusive_ptr.h>

#include <algorithm>

namespace torch_tpu {

Graph::Graph(c10::DeviceIndex device, const Nodes& nodes) : device(device), nodes(nodes) {
  entries_.reserve(2 * nodes.size());
  for (const Node& node : nodes) {
    structure.Add(node.signature->structure);
    shapes.Add(node.signature->shapes);
    shapes.Add(static_cast<uint64_t>(node.recomputed));
    for (const ValuePtr& operand : node.operands) {
      const int32_t reference = Refer(operand.get());
      operands.push_back(reference);
      structure.Add(static_cast<uint64_t>(reference));
    }
    for (const ValuePtr& result : node.results) {
      entries_.emplace(result.get(), Entry{static_cast<int32_t>(results.size()), 1});
      results.push_back(result.get());
    }
    ints.insert(ints.end(), node.ints.begin(), node.ints.end());
    floats.insert(floats.end(), node.floats.begin(), node.floats.end());
  }
  shapes.Add(structure);

  const auto held_outside = [&](Value* value) {
    return c10::raw::intrusive_ptr::use_count(value) > entries_.at(value).holds;
  };
  for (Value* result : results) live.push_back(static_cast<char>(held_outside(result)));
  for (Value* input : inputs) donatable.push_back(static_cast<char>(!held_outside(input)));
}

int32_t Graph::Refer(Value* value) {
  if (value == nullptr) return kUndefined;
  const auto [entry, is_new] = entries_.emplace(value, Entry{~static_cast<int32_t>(inputs.size()), 0});
  if (is_new) inputs.push_back(value);
  ++entry->second.holds;
  return entry->second.reference;
}

void DropLostNodes(Nodes& nodes) {
  const auto is_lost = [](const ValuePtr& value) { return value && value->state() == Value::State::kLost; };
  bool any_lost = false;
  for (Node& node : nodes) {
    // The step is known to be undone. Dropping the guard's flag and new value tells the lowering to give the old one.
    if (node.signature->keeps_old_value && is_lost(node.operands[0])) node.operands[0] = node.operands[2] = {};
    if (const auto* lost = std::ranges::find_if(node.operands, is_lost); lost != node.operands.end()) {
      for (const ValuePtr& result : node.results) result->Settle(Value::State::kLost, (*lost)->handle());
      any_lost = true;
    }
    any_lost = any_lost || std::ranges::any_of(node.results, is_lost);
  }
  if (!any_lost) return;
  std::erase_if(nodes, [&](const Node& node) {
    return std::ranges::any_of(node.operands, is_lost) || std::ranges::any_of(node.results, is_lost);
  });
}

}  // namespace torch_tpu
