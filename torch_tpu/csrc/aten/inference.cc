#include "torch_tpu/csrc/aten/inference.h"

#include <ATen/ops/zeros.h>

#include "torch_tpu/csrc/graph/capture.h"

namespace torch_tpu {
namespace {

c10::IValue StandIn(const c10::IValue& value, c10::DeviceType device) {
  if (value.isGenerator()) return {};
  if (value.isDevice()) return c10::Device(device);
  if (value.isList()) {
    c10::impl::GenericList items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) items.set(i, StandIn(items.get(i), device));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) return value;
  const at::Tensor& tensor = value.toTensor();
  return at::zeros({Span(tensor)}, tensor.options().device(device)).as_strided(tensor.sizes(), tensor.strides());
}

}  // namespace

bool IsStructured(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

Stack InferStructured(const Call& call) {
  // The composite kernel of such an op checks, allocates, and calls the out= variant, which this makes a no-op.
  Capture capture;
  capture.checked_op = call.op.schema().name();
  Stack stack = call.arguments.vec();
  call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  return stack;
}

Stack InferOn(c10::DeviceType device, const Call& call) {
  Stack stack;
  for (const c10::IValue& argument : call.arguments) stack.push_back(StandIn(argument, device));
  call.op.callBoxed(stack);
  return stack;
}

}  // namespace torch_tpu
