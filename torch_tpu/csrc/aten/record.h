#pragma once

#include "torch_tpu/csrc/aten/frontend.h"

namespace torch_tpu {

// How many bfloat16 passes a float32 matmul takes: as jax.lax.Precision, or -1 to follow PyTorch's setting.
void SetPrecisionOverride(int precision);
int GetPrecisionOverride();

// The plan of the signature with this key, from `make` if it is new.
std::shared_ptr<const CallPlan> FindCallPlan(const Hash& key, c10::function_ref<CallPlan()> make);
void ForgetCallPlans();

// Cuts the pending graph if `input` shows that a forward pass has begun while other work is pending.
void CutBeforeForward(const at::Tensor& input);

// Replaces the op's arguments on the stack by its results, and appends the node that computes them.
// If the call's plan is not to record it, leaves the stack alone. Returns that plan.
std::shared_ptr<const CallPlan> Record(const c10::OperatorHandle& op, const OpPlan& plan, c10::DeviceIndex device,
                                       Stack& stack);

}  // namespace torch_tpu
