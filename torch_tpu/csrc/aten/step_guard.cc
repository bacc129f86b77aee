#include "torch_tpu/csrc/aten/step_guard.h"

#include <algorithm>

#include "torch_tpu/csrc/aten/bounded_cache.h"
#include "torch_tpu/csrc/graph/pending.h"

namespace torch_tpu {
namespace {

auto* const signatures = new BoundedCache<Hash, Signature, Hash::Bucket>;

Node NewNode(bool chooses, const std::vector<Contents>& operands, const TypePtr& result, StepGuard::Describe describe) {
  Node node;
  Hash key;
  key.Add(static_cast<uint64_t>(chooses));
  for (const Contents& operand : operands) {
    key.Add(operand.type->hash);
    node.operands.push_back(operand.value);
    node.ints.push_back(0);
  }
  node.results = {c10::make_intrusive<Value>(result)};
  node.signature = signatures->Get(key, [&] {
    std::vector<TypePtr> types;
    types.reserve(operands.size());
    for (const Contents& operand : operands) types.push_back(operand.type);
    Signature signature = describe(chooses, types);
    signature.keeps_old_value = chooses;
    return signature;
  });
  return node;
}

const TypePtr& FlagType() {
  static const auto* const type = new TypePtr(std::make_shared<ArrayType>(c10::kBool, c10::DimVector()));
  return *type;
}

}  // namespace

StepGuard::StepGuard(const Tensors& before) {
  by_storage_.reserve(before.size());
  storage_at_.reserve(before.size());
  for (const auto& [place, tensor] : before) {
    const uintptr_t address = storage_at_[place] = StorageState::Of(tensor.storage()).address;
    by_storage_.emplace(address, ReadContents(tensor));
  }
}

void StepGuard::Watch(const std::vector<at::Tensor>& gradients, Describe describe) {
  std::map<c10::DeviceIndex, std::vector<Contents>> by_device;
  for (const at::Tensor& gradient : gradients) by_device[gradient.device().index()].push_back(ReadContents(gradient));
  for (const auto& [device, operands] : by_device) {
    Node node = NewNode(false, operands, FlagType(), describe);
    flags_[device] = node.results[0];
    const std::lock_guard lock(GraphLock());
    Append(device, std::move(node));
  }
}

const Contents* StepGuard::Before(uint64_t place, const StorageState& state) const {
  auto found = by_storage_.find(state.address);
  if (const auto other = storage_at_.find(place); found == by_storage_.end() && other != storage_at_.end()) {
    found = by_storage_.find(other->second);
  }
  return found == by_storage_.end() ? nullptr : &found->second;
}

void StepGuard::Finish(const Tensors& after, Describe describe) {
  ska::flat_hash_set<uintptr_t> seen;
  for (const auto& [place, tensor] : after) {
    StorageState& state = StorageState::Of(tensor.storage());
    const auto flag = flags_.find(state.device);
    const Contents* old = Before(place, state);
    if (flag == flags_.end() || old == nullptr || !seen.insert(state.address).second) continue;
    const Contents now = ReadContents(tensor);
    if (!now.value || old->value == now.value || old->type->nbytes != now.type->nbytes) continue;
    Node node = NewNode(true, {{FlagType(), flag->second}, *old, now}, now.type, describe);
    const std::lock_guard lock(GraphLock());
    state.Assign({now.type, node.results[0]});
    Append(state.device, std::move(node));
  }
  by_storage_.clear();  // Their buffers can now be donated.
}

bool StepGuard::WasUndone() const {
  return std::ranges::any_of(flags_, [](const auto& flag) { return flag.second->state() == Value::State::kLost; });
}

}  // namespace torch_tpu
