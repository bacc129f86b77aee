#include "torch_tpu/csrc/device/plain_dispatch.h"

#include <torch/csrc/jit/frontend/tracer.h>

namespace torch_tpu {

PlainDispatch::PlainDispatch() : trace_(torch::jit::tracer::getTracingState()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
  // Leaving out the tracer's dispatch key is not enough: PyTorch's Python bindings look at its state themselves.
  if (trace_) torch::jit::tracer::setTracingState(nullptr);
}

PlainDispatch::~PlainDispatch() {
  if (trace_) torch::jit::tracer::setTracingState(std::move(trace_));
  at::impl::PythonTorchFunctionTLS::set_disabled_state(torch_function_);
}

}  // namespace torch_tpu
