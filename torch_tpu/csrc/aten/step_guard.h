#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <map>

#include "torch_tpu/csrc/device/storage.h"
#include "torch_tpu/csrc/graph/node.h"

namespace torch_tpu {

// Undoes an optimizer step, on the device, if its gradients come from a failed check. One node a device computes a flag
// from the gradients, and one node a storage then chooses between the values from before and after the step.
// lowering/step_guard.py gives both their meaning.
class StepGuard {
 public:
  // A parameter or a tensor of the optimizer's state, and a hash of where the optimizer keeps it.
  using Tensors = std::vector<std::pair<uint64_t, at::Tensor>>;
  // The signature of the flag's node, or of a choosing one, for operands of these types.
  using Describe = c10::function_ref<Signature(bool chooses, const std::vector<TypePtr>& operands)>;

  explicit StepGuard(const Tensors& before);

  void Watch(const std::vector<at::Tensor>& gradients, Describe describe);
  void Finish(const Tensors& after, Describe describe);
  // As far as the host knows. It knows for certain once it has waited for the step.
  bool WasUndone() const;

 private:
  const Contents* Before(uint64_t place, const StorageState& state) const;

  ska::flat_hash_map<uintptr_t, Contents> by_storage_;
  ska::flat_hash_map<uint64_t, uintptr_t> storage_at_;  // For optimizers that replace a tensor with a new one.
  std::map<c10::DeviceIndex, ValuePtr> flags_;
};

}  // namespace torch_tpu
