#include "torch_tpu/csrc/device/plain_dispatch.h"

#include <ATen/record_function.h>
#include <torch/csrc/jit/frontend/tracer.h>

namespace torch_tpu {

PlainDispatch::PlainDispatch()
    : trace_(torch::jit::tracer::getTracingState()), is_profiled_(at::hasCallbacks() && at::isRecordFunctionEnabled()) {
  if (is_profiled_) at::enableRecordFunction(false);
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
  // Leaving out the tracer's dispatch key is not enough: PyTorch's Python bindings look at its state themselves.
  if (trace_) torch::jit::tracer::setTracingState(nullptr);
}

PlainDispatch::~PlainDispatch() {
  if (is_profiled_) at::enableRecordFunction(true);
  if (trace_) torch::jit::tracer::setTracingState(std::move(trace_));
  at::impl::PythonTorchFunctionTLS::set_disabled_state(torch_function_);
}

}  // namespace torch_tpu
