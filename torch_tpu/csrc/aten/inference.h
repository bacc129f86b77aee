#pragma once

#include "torch_tpu/csrc/aten/frontend.h"

// Ways to learn the sizes, strides and dtypes of a call's outputs without computing them.
namespace torch_tpu {

// Whether the op's checks and output layout are code that it shares with its CPU kernel.
bool IsStructured(const c10::OperatorHandle& op);

// Runs that code, so the outputs and the errors are exactly the CPU's.
Stack InferStructured(const Call& call);

// Runs the op on stand-ins for its tensors: empty ones on the meta device, or zeros on the CPU.
Stack InferOn(c10::DeviceType device, const Call& call);

}  // namespace torch_tpu
