#include "torch_tpu/csrc/aten/overflow.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace torch_tpu {
namespace {

template <typename Type>
constexpr double kMax = static_cast<double>(std::numeric_limits<Type>::max());
constexpr double kHalfMax = 65504;

// In rising order. Argument checks often test 0 and 1, and the rest are the sizes at which some dtype ends.
constexpr double kLimits[] = {
    0,
    0x1p-127,  // The least float8_e8m0fnu.
    1,
    kMax<int8_t>,
    kMax<int8_t> + 1,
    240,  // float8_e4m3fnuz
    kMax<uint8_t>,
    448,  // float8_e4m3fn
    kMax<int16_t>,
    kMax<int16_t> + 1,
    57344,  // float8_e5m2
    kHalfMax,
    kMax<uint16_t>,
    kMax<int32_t>,
    kMax<int32_t> + 1,
    kMax<uint32_t>,
    kMax<int64_t>,
    kMax<uint64_t>,
    0x1p127,     // float8_e8m0fnu
    0x1.fep127,  // bfloat16
    kMax<float>,
    kMax<double>,
};
static_assert(std::ranges::is_sorted(kLimits));

// Whether the number fits both this dtype and any that an op on it may compute in.
bool SurelyFits(const c10::Scalar& number, c10::ScalarType dtype) {
  if (number.isComplex()) return false;
  const double value = number.toDouble();
  if (c10::isIntegralType(dtype, /*includeBool=*/true)) return value >= 0 && value <= kMax<int8_t>;
  return c10::elementSize(dtype) > 1 && (!std::isfinite(value) || std::abs(value) <= kHalfMax);
}

c10::TypeKind KindOf(const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.real_type())->kind();
}

// The number that an argument gives the op to compute with. A size or a dimension is not one.
std::optional<c10::Scalar> NumberIn(const c10::IValue& value, c10::TypeKind kind) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu()) return value.toTensor().item();
  const bool takes_number = kind == c10::TypeKind::NumberType || kind == c10::TypeKind::FloatType;
  if (takes_number && (value.isScalar() || value.isUnsigned())) return value.toScalar();
  return std::nullopt;
}

bool MayOverflow(const Call& call) {
  std::vector<c10::Scalar> numbers;
  std::vector<c10::ScalarType> dtypes = {c10::get_default_dtype_as_scalartype()};
  for (const View& operand : call.operands) dtypes.push_back(operand.dtype);
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const c10::IValue& value = call.arguments[i];
    const c10::TypeKind kind = KindOf(call.op.schema().arguments()[i]);
    if (const auto number = NumberIn(value, kind)) numbers.push_back(*number);
    if (kind == c10::TypeKind::ScalarTypeType && !value.isNone()) dtypes.push_back(value.toScalarType());
  }
  return std::ranges::any_of(numbers, [&](const c10::Scalar& number) {
    return std::ranges::any_of(dtypes, [&](c10::ScalarType dtype) { return !SurelyFits(number, dtype); });
  });
}

// The argument for the CPU, with every size cut to 2. Cutting to 1 would not do: the CPU fills a single element by
// another path, which lets a float overflow.
c10::IValue Shrunk(const c10::IValue& value, c10::TypeKind kind) {
  constexpr int64_t kMaxSize = 2;
  if (kind == c10::TypeKind::GeneratorType) return at::detail::createCPUGenerator();
  if (kind == c10::TypeKind::DeviceObjType) return c10::Device(c10::kCPU);
  if (value.isInt() && (kind == c10::TypeKind::IntType || kind == c10::TypeKind::SymIntType)) {
    return std::clamp<int64_t>(value.toInt(), 0, kMaxSize);
  }
  if (value.isList()) {
    c10::impl::GenericList items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) items.set(i, Shrunk(items.get(i), items.elementType()->kind()));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) return value;
  c10::DimVector sizes(value.toTensor().sizes());
  for (int64_t& size : sizes) size = std::min(size, kMaxSize);
  return at::zeros(sizes, value.toTensor().options().device(c10::kCPU));
}

// The argument with 1 in place of its number, which stays an integer only if it was one.
c10::IValue WithOne(const c10::IValue& value, c10::TypeKind kind) {
  const auto number = NumberIn(value, kind);
  if (!number || number->isBoolean()) return value;
  const c10::Scalar one = number->isIntegral(/*includeBool=*/false) ? c10::Scalar(1) : c10::Scalar(1.0);
  return value.isTensor() ? c10::IValue(at::native::wrapped_scalar_tensor(one)) : c10::IValue(one);
}

// Runs the op on the CPU, on tiny tensors of zeros.
void RunShrunk(const Call& call, bool with_ones) {
  Stack stack;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const c10::TypeKind kind = KindOf(call.op.schema().arguments()[i]);
    stack.push_back(Shrunk(with_ones ? WithOne(call.arguments[i], kind) : call.arguments[i], kind));
  }
  call.op.callBoxed(stack);
}

// An op of another library may do anything, and one that takes no generator would draw from the user's.
bool IsSafeToTry(const c10::OperatorHandle& op) {
  return op.operator_name().getNamespace() == "aten" &&
         (!op.hasTag(at::Tag::nondeterministic_seeded) || op.schema().argumentIndexWithName("generator"));
}

}  // namespace

uint64_t Range(double number) {
  if (std::isnan(number)) return ~uint64_t{0};
  const double size = std::abs(number);
  const double* limit = std::lower_bound(std::begin(kLimits), std::end(kLimits), size);
  const bool on_limit = limit != std::end(kLimits) && *limit == size;
  return (limit - kLimits) << 2 | on_limit << 1 | (number < 0);
}

void CheckNumbersFit(const Call& call) {
  if (!MayOverflow(call) || !IsSafeToTry(call.op)) return;
  try {
    RunShrunk(call, /*with_ones=*/false);
  } catch (const c10::Error& error) {
    // The numbers are not to blame if the CPU fails alike without them: it may lack the dtype, or refuse the sizes.
    try {
      RunShrunk(call, /*with_ones=*/true);
    } catch (const c10::Error& other) {
      if (other.msg() == error.msg()) return;
    }
    throw;
  }
}

}  // namespace torch_tpu
