#pragma once

#include <ATen/core/Tensor.h>

#include "torch_tpu/csrc/device/storage.h"

namespace torch_tpu {

// A tensor on a new storage, in the dtype of its contents.
at::Tensor NewTensor(c10::DeviceIndex device, Contents contents, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// The tensor's own strides if it is dense, or else dense ones in the same order.
c10::DimVector DenseStrides(const at::TensorBase& tensor);

}  // namespace torch_tpu
