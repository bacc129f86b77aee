#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <memory>

namespace torch::jit::tracer {
struct TracingState;
}

namespace torch_tpu {

// Sends the backend's own ATen calls straight to kernels: past autograd, autocast, torch.func, torch.jit.trace, the
// profiler and the user's modes.
class PlainDispatch {
 public:
  PlainDispatch();
  ~PlainDispatch();
  PlainDispatch(const PlainDispatch&) = delete;
  PlainDispatch& operator=(const PlainDispatch&) = delete;

 private:
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::impl::TorchFunctionDisabledState torch_function_ = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  std::shared_ptr<torch::jit::tracer::TracingState> trace_;
  bool is_profiled_;
};

}  // namespace torch_tpu
