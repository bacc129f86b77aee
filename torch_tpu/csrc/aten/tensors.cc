// The kernels that only make or change metadata: empty tensors, views, set_ and resize_.
#include "torch_tpu/csrc/aten/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "torch_tpu/csrc/device/devices.h"
#include "torch_tpu/csrc/graph/runtime.h"
#include "torch_tpu/csrc/graph/view.h"

namespace torch_tpu {
namespace {

at::Tensor MakeTensor(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> optional_dtype,
                        std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                        std::optional<bool> pin_memory) {
  const c10::DeviceIndex index = ResolveDevice(device);
  GetRuntime();
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  const c10::ScalarType dtype = c10::dtype_or_default(optional_dtype);
  const auto nbytes = static_cast<int64_t>(at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype)));
  TypePtr type = DenseType(dtype, sizes, strides);
  if (type->nbytes != nbytes) type = FlatType(dtype, nbytes);
  return NewTensor(index, {std::move(type), {}}, sizes, strides);
}

c10::DimVector StridesOf(c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (format.value_or(c10::MemoryFormat::Contiguous) == c10::MemoryFormat::Contiguous) {
    return c10::contiguous_strides(sizes);
  }
  return c10::DimVector(at::detail::empty_meta(sizes, c10::kByte, format).strides());
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                 std::optional<c10::Device> device, std::optional<bool> pin_memory,
                 std::optional<c10::MemoryFormat> format) {
  return EmptyStrided(sizes, StridesOf(sizes, format), dtype, layout, device, pin_memory);
}

// Undefined contents read as zeros, so these cost nothing.
at::Tensor EfficientZeros(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                          std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                          std::optional<bool> pin_memory) {
  return Empty(sizes, dtype, layout, device, pin_memory, std::nullopt);
}

// Gives the tensor this geometry, growing its storage if that is too small.
void Restride(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const size_t nbytes = at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (nbytes > self.storage().nbytes()) ResizeStorage(self.storage(), nbytes);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const at::Tensor& Resize(const at::Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (format || self.sizes() != sizes) Restride(self, sizes, StridesOf(sizes, format), self.storage_offset());
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): resize_'s schema fixes the signature.
}

at::Tensor& SetStorage(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides, /*check_offset_in_bounds=*/false);
  Restride(self, sizes, strides.empty() ? c10::IntArrayRef(c10::contiguous_strides(sizes)) : strides, offset);
  return self;
}

at::Tensor& SetEmpty(at::Tensor& self) {
  return SetStorage(self, NewStorage(self.device().index(), {FlatType(self.scalar_type(), 0), {}}), 0, {0}, {});
}

void RecordStream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

// Lets `.data` take a tensor from the CPU, or give it one. Module.to() then keeps each Parameter, and so tied weights.
bool CanShallowCopy(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && tensor.key_set().has(c10::DispatchKey::Dense) &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(CanShallowCopy));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(CanShallowCopy));
  m.impl("empty.memory_format", TORCH_FN(Empty));
  m.impl("empty_strided", TORCH_FN(EmptyStrided));
  m.impl("_efficientzerotensor", TORCH_FN(EfficientZeros));
  m.impl("resize_", TORCH_FN(Resize));
  m.impl("set_", TORCH_FN(SetEmpty));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(SetStorage));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("record_stream", TORCH_FN(RecordStream));
}

}  // namespace

at::Tensor NewTensor(c10::DeviceIndex device, Contents contents, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const c10::ScalarType dtype = contents.type->dtype;
  return MakeTensor(NewStorage(device, std::move(contents)), dtype, sizes, strides);
}

c10::DimVector DenseStrides(const at::TensorBase& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return c10::DimVector(tensor.strides());
  return c10::DimVector(c10::IntArrayRef(at::infer_dense_strides(tensor.sizes(), tensor.strides())));
}

}  // namespace torch_tpu
