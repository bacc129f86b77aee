// Keeps scaled_dot_product_attention as one op, where it would otherwise decay into bmm and softmax.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

namespace torch_tpu {
namespace {

constexpr int64_t kMinFlashLength = 1024;
constexpr int64_t kMaxFlashFeatures = 256;  // Wider blocks may not fit a core's own memory.

// PyTorch's own formula serves the rest: it broadcasts, names bad arguments, and has every kind of derivative.
bool CanFuse(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
             const std::optional<at::Tensor>& mask, bool is_causal, bool grouped) {
  for (const at::Tensor* tensor : {&query, &key, &value}) {
    if (tensor->is_nested() || tensor->dim() != 4 || !tensor->is_floating_point() || tensor->sym_numel() == 0 ||
        tensor->sym_size(0) != query.sym_size(0) || tensor->_fw_grad(0).defined()) {
      return false;
    }
  }
  if (mask && (is_causal || mask->requires_grad() || mask->dim() > 4)) return false;
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) return false;
  const bool heads_fit = grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1);
  return heads_fit && key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
         query.sym_size(3) == key.sym_size(3);
}

// Whether the flash kernel of lowering/ops/flash_attention.py can serve a call that can be fused.
bool CanFlash(const at::Tensor& query, const at::Tensor& value, const std::optional<at::Tensor>& mask, double dropout) {
  return dropout == 0 && query.scalar_type() != at::kDouble && (!mask || mask->scalar_type() == at::kBool) &&
         query.sym_size(3) <= kMaxFlashFeatures && value.sym_size(3) <= kMaxFlashFeatures;
}

// A mask for each head takes the kernel as much memory as the scores would.
bool ShouldFlash(const at::Tensor& query, const at::Tensor& key, const std::optional<at::Tensor>& mask) {
  return query.sym_size(2) >= kMinFlashLength && key.sym_size(2) >= kMinFlashLength &&
         (!mask || mask->dim() < 3 || mask->sym_size(-3) == 1);
}

int64_t ChooseBackend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                      std::optional<double> /*scale*/, bool grouped) {
  const at::Context& context = at::globalContext();
  const bool plain = context.userEnabledOverrideableSDP();
  const bool flash = context.userEnabledFlashSDP();
  const bool either = context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
  if (!(plain || flash || either) || !CanFuse(query, key, value, mask, is_causal, grouped)) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
  const bool only_flash = flash && !plain && !either && !context.userEnabledMathSDP();
  const bool use_kernel =
      (flash || either) && CanFlash(query, value, mask, dropout) && (only_flash || ShouldFlash(query, key, mask));
  // The choice is an op of its own, so that it lasts into the backward pass and into a compiled graph.
  return static_cast<int64_t>(use_kernel ? at::SDPBackend::cudnn_attention : at::SDPBackend::overrideable);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&ChooseBackend);
  m.impl("_fused_sdp_choice", TORCH_FN(ChooseBackend));
}

}  // namespace
}  // namespace torch_tpu
