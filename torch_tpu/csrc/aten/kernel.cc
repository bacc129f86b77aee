#include "torch_tpu/csrc/aten/kernel.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TracerMode.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <set>

#include "torch_tpu/csrc/aten/arguments.h"
#include "torch_tpu/csrc/aten/bounded_cache.h"
#include "torch_tpu/csrc/aten/copy.h"
#include "torch_tpu/csrc/aten/inference.h"
#include "torch_tpu/csrc/aten/record.h"
#include "torch_tpu/csrc/device/devices.h"
#include "torch_tpu/csrc/device/plain_dispatch.h"
#include "torch_tpu/csrc/graph/capture.h"
#include "torch_tpu/csrc/graph/cuts.h"

namespace torch_tpu {
namespace {

using Kind = OpRoute::Kind;

Frontend* frontend = nullptr;
auto* const op_routes = new BoundedCache<c10::OperatorHandle, OpRoute>;

std::shared_ptr<const OpRoute> RouteOf(const c10::OperatorHandle& op) {
  return op_routes->Get(op, [&] { return frontend->RouteOp(op); });
}

void RunOnCpu(const c10::OperatorHandle& op, Stack& stack) {
  Capture::Refuse("a fallback of " + c10::toString(op.operator_name()), /*is_fallback=*/true);
  frontend->NoteFallback(op);
  const PlainDispatch plain;
  for (auto argument = stack.end() - static_cast<ptrdiff_t>(op.schema().arguments().size()); argument != stack.end();
       ++argument) {
    TORCH_CHECK(!argument->isGenerator(), op.schema().name(), " runs on the CPU, where it cannot use a tpu generator.");
  }
  at::native::cpu_fallback(op, &stack, /*error_on_views=*/true);
}

// Serves an op that is not derived from another. Returns false, leaving the stack alone, if only the CPU can.
bool Serve(const c10::OperatorHandle& op, const OpRoute& route, c10::DeviceIndex device, Stack& stack) {
  if (route.kind == Kind::kKernel) {
    frontend->RunKernel(route.kernel, op, stack);
    return true;
  }
  if (route.kind != Kind::kRecord) return false;
  const auto call = Record(op, route, device, stack);
  if (call->kind == Kind::kKernel) frontend->RunKernel(call->kernel, op, stack);
  return call->kind != Kind::kFallback;
}

void CheckOverlap(const OpRoute& route, c10::ArrayRef<c10::IValue> inputs, const at::Tensor& destination) {
  if (!route.may_self_overlap) at::assert_no_internal_overlap(destination);
  for (const c10::IValue& input : inputs) {
    ForEachTensor(input, [&](const at::Tensor& tensor) {
      if (route.no_aliasing) {
        at::assert_no_overlap(destination, tensor);
      } else if (!route.may_self_overlap) {
        at::assert_no_partial_overlap(destination, tensor);
      }
    });
  }
}

void WriteResult(const OpRoute& route, c10::ArrayRef<c10::IValue> inputs, const at::Tensor& destination,
                 const at::Tensor& result) {
  const at::ScalarType from = result.scalar_type();
  const at::ScalarType to = destination.scalar_type();
  TORCH_CHECK(!route.exact_dtype || from == to, "Expected out tensor to have dtype ", from, ", but got ", to,
              " instead");
  TORCH_CHECK(c10::canCast(from, to), "result type ", from, " can't be cast to the desired output type ", to);
  CheckOverlap(route, inputs, destination);
  if (route.kind == Kind::kInPlace) {
    TORCH_CHECK(destination.sizes() == result.sizes(), "output with shape ", destination.sizes(),
                " doesn't match the broadcast shape ", result.sizes());
  } else if (const PlainDispatch plain; at::native::resize_output(destination, result.sizes())) {
    destination.as_strided_(result.sizes(), result.strides());
    CheckOverlap(route, inputs, destination);
  }
  CopyOnDevice(destination, result);
}

c10::IValue DefaultOf(const c10::Argument& argument) {
  const auto& value = argument.default_value();
  TORCH_INTERNAL_ASSERT(value.has_value(), argument.name(), " has no default.");
  return *value;
}

// Serves an in-place or out= op: its functional form, then a write to each destination.
bool ServeVariant(const c10::OperatorHandle& op, const c10::OperatorHandle& functional, const OpRoute& route,
                  c10::DeviceIndex device, Stack& stack) {
  const size_t count = op.schema().arguments().size();
  const size_t written = functional.schema().returns().size();
  const auto arguments = torch::jit::last(stack, count);
  const bool in_place = route.kind == Kind::kInPlace;
  const auto destinations = in_place ? arguments.slice(0, 1) : arguments.slice(count - written);
  const auto inputs = in_place ? arguments.slice(1) : arguments.slice(0, count - written);
  for (const c10::IValue& destination : destinations) {
    if (destination.toTensor().device() != c10::Device(kTpu, device)) {
      RaiseMixedDevices(op, device, destination.toTensor());
    }
  }

  const Capture* capture = Capture::Current();
  if (capture == nullptr || capture->checked_op != op.schema().name()) {
    Stack call;
    call.reserve(route.sources.size() + written);
    for (size_t i = 0; i < route.sources.size(); ++i) {
      const int source = route.sources[i];
      call.push_back(source >= 0                     ? arguments[source]
                     : source == OpRoute::kOutDevice ? c10::IValue(c10::Device(kTpu, device))
                                                     : DefaultOf(functional.schema().arguments()[i]));
    }
    if (route.dtype_argument >= 0 && call[route.dtype_argument].isNone()) {
      call[route.dtype_argument] = destinations[0].toTensor().scalar_type();
    }
    if (!Serve(functional, *RouteOf(functional), device, call)) return false;
    for (size_t i = 0; i < written; ++i) {
      if (call[i].toTensor().defined()) WriteResult(route, inputs, destinations[i].toTensor(), call[i].toTensor());
    }
  }
  const auto first = stack.end() - static_cast<ptrdiff_t>(count);
  if (in_place) {
    stack.erase(first + 1, stack.end());
  } else {
    stack.erase(first, stack.end() - static_cast<ptrdiff_t>(written));
  }
  return true;
}

void Kernel(const c10::OperatorHandle& op, Stack* stack) {
  GetRuntime();
  // torch.jit.trace pauses inside each op that it records. It leaves out a few, such as convolution, and records what
  // their composite kernels call.
  if (at::tracer::impl::is_dispatch_enabled() &&
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  }
  const auto route = RouteOf(op);
  const c10::DeviceIndex device = DeviceOfCall(torch::jit::last(*stack, op.schema().arguments().size()));
  const auto& functional = route->functional;
  const bool served =
      functional ? ServeVariant(op, *functional, *route, device, *stack) : Serve(op, *route, device, *stack);
  if (!served) RunOnCpu(op, *stack);
  AfterOp(device);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&Kernel>()); }

}  // namespace

void SetFrontend(Frontend* installed) { frontend = installed; }
Frontend& GetFrontend() { return *frontend; }

void RegisterKernels(const std::vector<std::string>& names) {
  static auto* libraries = new std::map<std::string, torch::Library>;
  const std::set<std::string> wanted(names.begin(), names.end());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    const std::string full_name = c10::toString(name);
    if (!wanted.contains(full_name) && !IsStructured(*op)) continue;
    const std::string space(name.getNamespace().value_or("aten"));
    libraries->try_emplace(space, torch::Library::IMPL, space, c10::DispatchKey::PrivateUse1, __FILE__, __LINE__)
        .first->second.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<&Kernel>());
  }
}

void ForgetOps() {
  op_routes->Clear();
  ForgetCallSpecs();
}

}  // namespace torch_tpu
