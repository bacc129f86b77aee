#pragma once

#include <ATen/core/TensorBase.h>

#include "torch_tpu/csrc/graph/value.h"

namespace torch_tpu {

// How a tensor addresses its storage. The offset is left out, because it may be a run-time argument.
struct View {
  View(const at::TensorBase& tensor, TypePtr storage);

  c10::ScalarType dtype;
  c10::DimVector sizes;
  c10::DimVector strides;
  bool conjugated;
  bool negated;
  TypePtr storage;
  // The periods, in elements, whose multiples the tensor's smaller-strided dimensions do not run across.
  // That is all that the lowering needs to know of an offset to slice the storage in several dimensions.
  c10::DimVector periods;
};

// Adds to `hash` all that a View of `tensor` would hold.
void HashView(const at::TensorBase& tensor, const ArrayType& storage, Hash& hash);

// The type that holds the elements of a dense tensor in memory order.
TypePtr DenseType(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// The type that holds `nbytes` as a vector of `dtype`, or of bytes where they do not divide.
TypePtr FlatType(c10::ScalarType dtype, int64_t nbytes);

// Whether the tensor addresses each byte of its storage exactly once.
bool CoversStorage(const at::TensorBase& tensor);

// The number of elements from the tensor's first to its last.
int64_t Span(const at::TensorBase& tensor);

}  // namespace torch_tpu
