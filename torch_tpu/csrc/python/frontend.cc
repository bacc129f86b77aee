// The frontend, which is Python, as the recording kernel sees it.
#include "torch_tpu/csrc/aten/frontend.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include "torch_tpu/csrc/aten/inference.h"
#include "torch_tpu/csrc/aten/tensors.h"
#include "torch_tpu/csrc/device/plain_dispatch.h"
#include "torch_tpu/csrc/python/bridge.h"

namespace torch_tpu {
namespace {

using Return = CallPlan::Return;

py::list ToPython(c10::ArrayRef<c10::IValue> values) {
  py::list objects;
  for (const c10::IValue& value : values) objects.append(torch::jit::toPyObject(value));
  return objects;
}

// The stack holds dtypes, layouts and memory formats as integers.
py::list ToArguments(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  py::list objects = ToPython(values);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isInt()) continue;
    c10::TypePtr type = op.schema().arguments()[i].real_type();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (type->kind() == c10::TypeKind::ScalarTypeType) objects[i] = values[i].toScalarType();
    if (type->kind() == c10::TypeKind::MemoryFormatType) objects[i] = values[i].toMemoryFormat();
    if (type->kind() == c10::TypeKind::LayoutType) objects[i] = py::module_::import("torch").attr("strided");
  }
  return objects;
}

c10::IValue ToReturn(const py::handle& object, const c10::Argument& schema) {
  if (object.is_none() && schema.type()->kind() == c10::TypeKind::TensorType) return at::Tensor();
  return torch::jit::toIValue(object, schema.real_type());
}

void AddResult(CallPlan& plan, const at::Tensor& like) {
  c10::DimVector strides = DenseStrides(like);
  TypePtr type = DenseType(like.scalar_type(), like.sizes(), strides);
  plan.results.push_back({c10::DimVector(like.sizes()), std::move(strides), std::move(type)});
}

Return AddReturn(CallPlan& plan, const c10::FunctionSchema& schema, size_t index, const py::handle& object) {
  const c10::Argument& returned = schema.returns()[index];
  if (returned.alias_info() != nullptr) {
    const auto& arguments = schema.arguments();
    const auto same = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
      return argument.alias_info() != nullptr && *argument.alias_info() == *returned.alias_info();
    });
    return {Return::Kind::kArgument, static_cast<size_t>(same - arguments.begin()), {}};
  }
  c10::IValue value = ToReturn(object, returned);
  if (value.isTensorList()) {
    for (const at::Tensor& item : value.toTensorVector()) AddResult(plan, item);
    return {Return::Kind::kResults, value.toListRef().size(), {}};
  }
  if (!value.isTensor() || !value.toTensor().defined()) return {Return::Kind::kConstant, 0, std::move(value)};
  AddResult(plan, value.toTensor());
  return {Return::Kind::kResult, 1, {}};
}

CallPlan FromSignature(const py::object& signature) {
  CallPlan plan;
  plan.structure = ToHash(signature.attr("structure_digest"));
  plan.shapes = ToHash(signature.attr("digest"));
  plan.draws = signature.attr("draws").cast<uint64_t>();
  plan.has_effect = signature.attr("has_effect").cast<bool>();
  plan.payload = ToHandle(signature);
  return plan;
}

class PythonFrontend final : public Frontend {
 public:
  OpPlan PlanOp(const c10::OperatorHandle& op) override {
    const Callback callback;
    const py::object answer = callback.backend().attr("plan_op")(op.schema().name(), op.schema().overload_name());
    OpPlan plan;
    plan.kind = static_cast<OpPlan::Kind>(answer.attr("kind").cast<int>());
    plan.kernel = ToHandle(answer.attr("kernel"));
    for (const int use : answer.attr("uses").cast<std::vector<int>>())
      plan.uses.push_back(static_cast<OpPlan::Use>(use));
    plan.specialized = answer.attr("specialized").cast<std::vector<double>>();
    plan.reads_precision = answer.attr("reads_precision").cast<bool>();
    if (!answer.attr("functional").is_none()) {
      const auto [name, overload] = answer.attr("functional").cast<std::pair<std::string, std::string>>();
      plan.functional = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    }
    plan.sources = answer.attr("sources").cast<std::vector<int>>();
    plan.dtype_argument = answer.attr("dtype_argument").cast<int>();
    plan.exact_dtype = answer.attr("exact_dtype").cast<bool>();
    plan.no_aliasing = answer.attr("no_aliasing").cast<bool>();
    plan.may_self_overlap = answer.attr("may_self_overlap").cast<bool>();
    return plan;
  }

  CallPlan PlanCall(const Call& call) override {
    const Callback callback;
    const PlainDispatch plain;
    const py::object answer = callback.backend().attr("plan_call")(py::cast(&call, py::return_value_policy::reference));
    if (answer.is_none() || PyCallable_Check(answer.ptr()) != 0) {
      CallPlan plan;
      plan.kind = answer.is_none() ? OpPlan::Kind::kFallback : OpPlan::Kind::kKernel;
      plan.kernel = ToHandle(answer);
      return plan;
    }
    const auto [signature, returns, written] = answer.cast<std::tuple<py::object, py::list, std::vector<at::Tensor>>>();
    CallPlan plan = FromSignature(signature);
    for (size_t i = 0; i < returns.size(); ++i)
      plan.returns.push_back(AddReturn(plan, call.op.schema(), i, returns[i]));
    for (const at::Tensor& operand : written) AddResult(plan, operand);
    plan.written = signature.attr("written").cast<std::vector<size_t>>();
    return plan;
  }

  CallPlan PlanCopy(const View& destination, const View& source) override {
    const Callback callback;
    return FromSignature(
        callback.backend().attr("plan_copy")(torch_tpu::ToPython(destination), torch_tpu::ToPython(source)));
  }

  void RunKernel(const Handle& kernel, const c10::OperatorHandle& op, Stack& stack) override {
    const Callback callback;
    const PlainDispatch plain;
    const auto& returns = op.schema().returns();
    const size_t count = op.schema().arguments().size();
    const py::object result = FromHandle(kernel)(ToArguments(op, torch::jit::last(stack, count)));
    torch::jit::drop(stack, count);
    for (size_t i = 0; i < returns.size(); ++i) {
      stack.push_back(ToReturn(returns.size() == 1 ? result : py::object(result[py::int_(i)]), returns[i]));
    }
  }

  void NoteFallback(const c10::OperatorHandle& op) override {
    Callback().backend().attr("note_fallback")(c10::toString(op.operator_name()));
  }
};

py::list Slots(const Call& call) {
  py::list slots;
  for (const Slot& slot : call.slots)
    slots.append(py::make_tuple(static_cast<int>(slot.kind), slot.argument, slot.item));
  return slots;
}

py::list Operands(const Call& call) {
  py::list operands;
  for (const View& view : call.operands) operands.append(torch_tpu::ToPython(view));
  return operands;
}

}  // namespace

void BindFrontend(py::module_& module) {
  SetFrontend(new PythonFrontend);
  module.def("dense_strides", [](const at::Tensor& tensor) { return ToTuple(DenseStrides(tensor)); });

  py::class_<Call>(module, "Call")
      .def_readonly("device", &Call::device)
      .def_readonly("precision", &Call::precision)
      .def_property_readonly("name", [](const Call& call) { return call.op.schema().name(); })
      .def_property_readonly("overload", [](const Call& call) { return call.op.schema().overload_name(); })
      .def_property_readonly("structured", [](const Call& call) { return IsStructured(call.op); })
      .def("arguments", [](const Call& call) { return ToArguments(call.op, call.arguments); })
      .def("slots", Slots)
      .def("operands", Operands)
      .def("infer_structured", [](const Call& call) { return ToPython(InferStructured(call)); })
      .def("infer_on_meta", [](const Call& call) { return ToPython(InferOn(c10::kMeta, call)); })
      .def("infer_on_cpu", [](const Call& call) { return ToPython(InferOn(c10::kCPU, call)); });
}

}  // namespace torch_tpu
