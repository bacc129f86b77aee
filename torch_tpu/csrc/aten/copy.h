#pragma once

#include <ATen/core/Tensor.h>

namespace torch_tpu {

// Records a write of `source`, broadcast and converted, through `destination`. Both are on one device.
void CopyOnDevice(const at::Tensor& destination, const at::Tensor& source);

}  // namespace torch_tpu
