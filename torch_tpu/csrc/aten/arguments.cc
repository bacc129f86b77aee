#include "torch_tpu/csrc/aten/arguments.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include <algorithm>
#include <bit>

#include "torch_tpu/csrc/aten/overflow.h"
#include "torch_tpu/csrc/device/devices.h"
#include "torch_tpu/csrc/device/plain_dispatch.h"
#include "torch_tpu/csrc/device/storage.h"

namespace torch_tpu {
namespace {

enum Tag : uint8_t { kNone, kTensor, kList, kString, kBool, kInt, kFloat, kComplex, kRuntimeInt, kRuntimeFloat };

bool IsWrappedNumber(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

}  // namespace

c10::DeviceIndex DeviceOfCall(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> named;
  for (const c10::IValue& argument : arguments) {
    c10::DeviceIndex found = -1;
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      if (found < 0 && tensor.is_privateuseone()) found = tensor.device().index();
    });
    if (found >= 0) return found;
    if (argument.isDevice() && argument.toDevice().is_privateuseone()) named = argument.toDevice();
  }
  return ResolveDevice(named);
}

void RaiseMixedDevices(const c10::OperatorHandle& op, c10::DeviceIndex device, const at::Tensor& other) {
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ",
              c10::Device(kTpu, device), " and ", other.device(), "! (in ", op.schema().name(), ")");
}

void GatherOnDevice(const c10::OperatorHandle& op, std::span<c10::IValue> arguments, c10::DeviceIndex device) {
  const c10::Device here(kTpu, device);
  const auto gather = [&](const at::Tensor& tensor, bool movable) {
    if (tensor.device() == here) return tensor;
    if (!movable) RaiseMixedDevices(op, device, tensor);
    const PlainDispatch plain;
    return tensor.to(here);
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& argument = arguments[i];
    bool elsewhere = false;
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      elsewhere = elsewhere || (tensor.device() != here && !IsWrappedNumber(tensor));
    });
    if (!elsewhere) continue;
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      const bool written = op.schema().arguments()[i].alias_info() != nullptr;
      argument = gather(tensor, tensor.is_cpu() && tensor.dim() == 0 && !written);
    } else {
      const bool are_indices = *op.schema().arguments()[i].type() == *c10::ListType::ofOptionalTensors();
      c10::impl::GenericList items = argument.toList().copy();
      for (size_t k = 0; k < items.size(); ++k) {
        ForEachTensor(items.get(k),
                      [&](const at::Tensor& item) { items.set(k, gather(item, are_indices && item.is_cpu())); });
      }
      argument = items;
    }
  }
}

Arguments::Arguments(const OpRoute& route, c10::ArrayRef<c10::IValue> arguments, Call* call)
    : route_(route), call_(call) {
  for (size_t i = 0; i < arguments.size(); ++i) Add(arguments[i], static_cast<int>(i), -1);
  node.ints.append(scalars_.begin(), scalars_.end());
}

void Arguments::Add(const c10::IValue& value, int argument, int item) {
  if (value.isTensor()) {
    AddTensor(value.toTensor(), argument, item);
  } else if (value.isScalar() || value.isUnsigned()) {
    AddNumber(value.toScalar(), argument, item);
  } else if (value.isList()) {
    const auto items = value.toListRef();
    key.Add(items.size() << 8 | kList);
    for (size_t i = 0; i < items.size(); ++i) Add(items[i], argument, static_cast<int>(i));
  } else if (value.isString()) {
    key.Add(kString);
    key.AddAll(value.toStringRef());
  } else {
    TORCH_CHECK(value.isNone() || value.isDevice() || value.isGenerator(), "An argument of type ", value.tagKind(),
                " cannot be recorded on the tpu device.");
    if (value.isGenerator()) generator = value.toGenerator();
    key.Add(kNone);
  }
}

void Arguments::AddTensor(const at::Tensor& tensor, int argument, int item) {
  if (!tensor.defined()) {
    key.Add(kNone);
    return;
  }
  if (tensor.is_cpu()) {
    AddNumber(at::native::_local_scalar_dense_cpu(tensor), argument, item);
    return;
  }
  Contents contents = ReadContents(tensor);
  const bool read = route_.uses[argument] != OpRoute::Use::kLayout && tensor.numel() > 0;
  key.Add(kTensor);
  HashView(tensor, *contents.type, key);
  tensors.push_back(&tensor);
  node.ints.push_back(read ? tensor.storage_offset() : 0);
  node.operands.push_back(read ? std::move(contents.value) : ValuePtr());
  if (call_ != nullptr) {
    call_->slots.push_back({Slot::Kind::kOperand, argument, item});
    call_->operands.emplace_back(tensor, contents.type);
  }
}

void Arguments::AddNumber(const c10::Scalar& number, int argument, int item) {
  if (number.isBoolean()) {
    key.Add(static_cast<uint64_t>(number.toBool()) << 8 | kBool);
    return;
  }
  if (number.isComplex()) {
    key.Add(kComplex);
    key.Add(std::bit_cast<uint64_t>(number.toComplexDouble().real()));
    key.Add(std::bit_cast<uint64_t>(number.toComplexDouble().imag()));
    return;
  }
  const bool is_float = number.isFloatingPoint();
  const bool is_huge = number.type() == c10::kUInt64;
  const double value = number.toDouble();
  if (route_.uses[argument] != OpRoute::Use::kRuntime || is_huge || std::ranges::count(route_.specialized, value) > 0) {
    key.Add(static_cast<uint64_t>(is_huge) << 8 | (is_float ? kFloat : kInt));
    key.Add(is_float ? std::bit_cast<uint64_t>(value) : is_huge ? number.toUInt64() : number.toLong());
    return;
  }
  key.Add(Range(value) << 8 | (is_float ? kRuntimeFloat : kRuntimeInt));
  if (is_float) {
    node.floats.push_back(value);
  } else {
    scalars_.push_back(number.toLong());
  }
  if (call_ != nullptr) call_->slots.push_back({is_float ? Slot::Kind::kFloat : Slot::Kind::kInt, argument, item});
}

}  // namespace torch_tpu
