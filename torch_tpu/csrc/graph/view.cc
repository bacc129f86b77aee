#include "torch_tpu/csrc/graph/view.h"

#include <algorithm>
#include <numeric>

namespace torch_tpu {
namespace {

c10::DimVector Periods(const at::TensorBase& tensor, const ArrayType& storage) {
  c10::DimVector periods;
  if (tensor.numel() == 0 || CoversStorage(tensor)) return periods;
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const auto consider = [&](int64_t period) {
    int64_t last = tensor.storage_offset() % period;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (strides[d] < period) last += (sizes[d] - 1) * strides[d];
    }
    if (last < period) periods.push_back(period);
  };
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] > 1) consider(strides[d]);
  }
  if (storage.dtype == tensor.scalar_type()) {
    int64_t stride = 1;
    for (size_t d = storage.shape.size(); d > 1; --d) consider(stride *= storage.shape[d - 1]);
  }
  return periods;
}

}  // namespace

View::View(const at::TensorBase& tensor, TypePtr storage)
    : dtype(tensor.scalar_type()),
      sizes(tensor.sizes()),
      strides(tensor.strides()),
      conjugated(tensor.is_conj()),
      negated(tensor.is_neg()),
      storage(std::move(storage)),
      periods(Periods(tensor, *this->storage)) {}

void HashView(const at::TensorBase& tensor, const ArrayType& storage, Hash& hash) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const bool covers = CoversStorage(tensor);
  hash.Add(sizes.size() << 16 | static_cast<uint64_t>(tensor.scalar_type()) << 8 | covers << 2 | tensor.is_conj() << 1 |
           tensor.is_neg());
  for (size_t d = 0; d < sizes.size(); ++d) {
    hash.Add(static_cast<uint64_t>(sizes[d]));
    hash.Add(static_cast<uint64_t>(strides[d]));
  }
  hash.Add(storage.hash.low);
  if (!covers) hash.AddAll(Periods(tensor, storage));
}

TypePtr DenseType(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  c10::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  c10::DimVector shape;
  for (const int64_t d : order) {
    if (sizes[d] == 0) return FlatType(dtype, 0);
    if (sizes[d] > 1) shape.push_back(sizes[d]);
  }
  return std::make_shared<ArrayType>(dtype, std::move(shape));
}

TypePtr FlatType(c10::ScalarType dtype, int64_t nbytes) {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  if (nbytes % width != 0) return FlatType(c10::kByte, nbytes);
  return std::make_shared<ArrayType>(dtype, c10::DimVector{nbytes / width});
}

bool CoversStorage(const at::TensorBase& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes();
}

int64_t Span(const at::TensorBase& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return tensor.numel();
  int64_t span = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) span += (tensor.size(d) - 1) * tensor.stride(d);
  return span;
}

}  // namespace torch_tpu
