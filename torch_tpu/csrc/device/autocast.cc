// torch.autocast("tpu"): the ops and policies that PyTorch lists for accelerators, served by one boxed kernel.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "torch_tpu/csrc/device/devices.h"

namespace torch_tpu {
namespace {

using at::autocast::CastPolicy;

at::ScalarType WidestType(c10::ArrayRef<c10::IValue> arguments) {
  at::ScalarType widest = at::autocast::get_autocast_dtype(kTpu);
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) widest = at::autocast::prioritize(widest, argument.toTensor(), kTpu);
  }
  return widest;
}

template <CastPolicy policy>
void Autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const size_t count = op.schema().arguments().size();
  const auto arguments = stack->end() - static_cast<ptrdiff_t>(count);
  if constexpr (policy == CastPolicy::fp32_set_opt_dtype) {
    const std::optional<int> index = op.schema().argumentIndexWithName("dtype");
    TORCH_INTERNAL_ASSERT(index.has_value(), op.schema().name(), " has no dtype.");
    c10::IValue& dtype = arguments[*index];
    if (dtype.isNone() && at::autocast::is_eligible(arguments->toTensor(), kTpu)) dtype = at::kFloat;
  } else {
    const at::ScalarType type = policy == CastPolicy::fp32      ? at::kFloat
                                : policy == CastPolicy::promote ? WidestType(torch::jit::last(*stack, count))
                                                                : at::autocast::get_autocast_dtype(kTpu);
    for (auto argument = arguments; argument != stack->end(); ++argument) {
      if (argument->isTensor()) {
        *argument = at::autocast::cached_cast(type, argument->toTensor(), kTpu);
      } else if (argument->isTensorList()) {
        *argument = at::autocast::cached_cast(type, at::TensorList(argument->toTensorVector()), kTpu);
      }
    }
  }
  op.callBoxed(stack);
}

template <CastPolicy policy>
void Register(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&Autocast<policy>>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define OP_NAME(op, ...) (#op __VA_OPT__("." #__VA_ARGS__)),
  for (const char* name : {AT_FORALL_LOWER_PRECISION_FP(OP_NAME)}) Register<CastPolicy::lower_precision_fp>(m, name);
  for (const char* name : {AT_FORALL_FP32(OP_NAME)}) Register<CastPolicy::fp32>(m, name);
  for (const char* name : {AT_FORALL_FP32_SET_OPT_DTYPE(OP_NAME)}) Register<CastPolicy::fp32_set_opt_dtype>(m, name);
  for (const char* name : {AT_FORALL_PROMOTE(OP_NAME)}) Register<CastPolicy::promote>(m, name);
#undef OP_NAME
  // The first is banned on CUDA and cast on the CPU; the others are listed with a change of overload.
  for (const char* name : {"binary_cross_entropy", "norm.Scalar", "norm.ScalarOpt_dim"}) {
    Register<CastPolicy::fp32>(m, name);
  }
}

}  // namespace
}  // namespace torch_tpu
