#pragma once

#include <span>

#include "torch_tpu/csrc/aten/frontend.h"

namespace torch_tpu {

// Calls `visit` with each defined tensor in an argument.
template <typename Visit>
void ForEachTensor(const c10::IValue& argument, const Visit& visit) {
  if (argument.isTensor()) {
    if (argument.toTensor().defined()) visit(argument.toTensor());
  } else if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) ForEachTensor(item, visit);
  }
}

// The device of the first tpu tensor among the arguments, else the one that they name, else the current one.
c10::DeviceIndex DeviceOfCall(c10::ArrayRef<c10::IValue> arguments);

[[noreturn]] void RaiseMixedDevices(const c10::OperatorHandle& op, c10::DeviceIndex device, const at::Tensor& other);

// Moves to the device the CPU tensors that may be mixed with it: scalars and indices. Raises for any other.
void GatherOnDevice(const c10::OperatorHandle& op, std::span<c10::IValue> arguments, c10::DeviceIndex device);

// One pass over a call's arguments, which separates its signature from what a node holds.
class Arguments {
 public:
  // Fills in `call`'s slots and operands, if it is given.
  Arguments(const OpRoute& route, c10::ArrayRef<c10::IValue> arguments, Call* call = nullptr);

  Hash key;  // Valid in this process only.
  Node node;
  c10::SmallVector<const at::Tensor*, 4> tensors;  // One an operand.
  std::optional<at::Generator> generator;

 private:
  void Add(const c10::IValue& value, int argument, int item);
  void AddTensor(const at::Tensor& tensor, int argument, int item);
  void AddNumber(const c10::Scalar& number, int argument, int item);

  const OpRoute& route_;
  Call* call_;
  c10::SmallVector<int64_t, 4> scalars_;
};

}  // namespace torch_tpu
