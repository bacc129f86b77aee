// The frontend, which is Python, as the recording kernel sees it.
#include "torch_tpu/csrc/aten/frontend.h"

#include <ATen/core/dispatch/ObservedOperators.h>
#include <ATen/record_function.h>
#include <pybind11/native_enum.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "torch_tpu/csrc/aten/inference.h"
#include "torch_tpu/csrc/aten/overflow.h"
#include "torch_tpu/csrc/aten/tensors.h"
#include "torch_tpu/csrc/device/plain_dispatch.h"
#include "torch_tpu/csrc/python/bridge.h"

namespace torch_tpu {
namespace {

using Return = CallPlan::Return;

// Keeps the ops that the frontend calls out of the profiler's list.
struct Unprofiled {
  Unprofiled() {
    if (at::hasCallbacks()) guard.emplace();
  }
  std::optional<at::DisableRecordFunctionGuard> guard;
};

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

py::object ToView(const View& view) {
  return py::module_::import("torch_tpu.lowering.ir").attr("View")(*torch_tpu::ToPython(view));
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
    return Callback().backend().attr("plan_op")(op.schema().name(), op.schema().overload_name()).cast<OpPlan>();
  }

  CallPlan PlanCall(const Call& call) override {
    const Callback callback;
    const PlainDispatch plain;
    const Unprofiled unprofiled;
    const py::object answer = callback.backend().attr("plan_call")(py::cast(&call, py::return_value_policy::reference));
    if (!answer.is_none()) CheckNumbersFit(call);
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
    return FromSignature(callback.backend().attr("plan_copy")(ToView(destination), ToView(source)));
  }

  void RunKernel(const Handle& kernel, const c10::OperatorHandle& op, Stack& stack) override {
    const Callback callback;
    const PlainDispatch plain;
    const Unprofiled unprofiled;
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

py::list Operands(const Call& call) {
  py::list operands;
  for (const View& view : call.operands) operands.append(ToView(view));
  return operands;
}

void BindOpPlan(py::module_& module) {
  py::native_enum<OpPlan::Kind>(module, "OpKind", "enum.Enum")
      .value("RECORD", OpPlan::Kind::kRecord)
      .value("IN_PLACE", OpPlan::Kind::kInPlace)
      .value("OUT", OpPlan::Kind::kOut)
      .value("KERNEL", OpPlan::Kind::kKernel)
      .value("FALLBACK", OpPlan::Kind::kFallback)
      .finalize();
  py::native_enum<OpPlan::Use>(module, "ArgumentUse", "enum.Enum")
      .value("STATIC", OpPlan::Use::kStatic)
      .value("RUNTIME", OpPlan::Use::kRuntime)
      .value("LAYOUT", OpPlan::Use::kLayout)
      .finalize();
  py::class_<OpPlan>(module, "OpPlan")
      .def(py::init([](OpPlan::Kind kind, py::object kernel) { return OpPlan{kind, ToHandle(std::move(kernel))}; }),
           py::arg("kind"), py::arg("kernel") = py::none())
      .def_readonly_static("DEFAULT", &OpPlan::kDefault)
      .def_readonly_static("OUT_DEVICE", &OpPlan::kOutDevice)
      .def_readwrite("uses", &OpPlan::uses)
      .def_readwrite("specialized", &OpPlan::specialized)
      .def_readwrite("reads_precision", &OpPlan::reads_precision)
      .def_readwrite("sources", &OpPlan::sources)
      .def_readwrite("dtype_argument", &OpPlan::dtype_argument)
      .def_readwrite("exact_dtype", &OpPlan::exact_dtype)
      .def_readwrite("no_aliasing", &OpPlan::no_aliasing)
      .def_readwrite("may_self_overlap", &OpPlan::may_self_overlap)
      .def("set_functional", [](OpPlan& plan, const char* name, const char* overload) {
        plan.functional = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
      });
}

}  // namespace

void BindFrontend(py::module_& module) {
  SetFrontend(new PythonFrontend);
  // A compiled graph is recorded by this op, inside a region that the profiler already names.
  c10::ObservedOperators::getUnobservedOperatorList().insert("torch_tpu::call");
  module.def("dense_strides", [](const at::Tensor& tensor) { return ToTuple(DenseStrides(tensor)); });

  BindOpPlan(module);
  py::native_enum<Slot::Kind>(module, "SlotKind", "enum.Enum")
      .value("OPERAND", Slot::Kind::kOperand)
      .value("INT", Slot::Kind::kInt)
      .value("FLOAT", Slot::Kind::kFloat)
      .finalize();
  py::class_<Slot>(module, "Slot")
      .def_readonly("kind", &Slot::kind)
      .def_readonly("argument", &Slot::argument)
      .def_readonly("item", &Slot::item);
  py::class_<Call>(module, "Call")
      .def_readonly("device", &Call::device)
      .def_readonly("slots", &Call::slots)
      .def_readonly("precision", &Call::precision)
      .def_property_readonly("name", [](const Call& call) { return call.op.schema().name(); })
      .def_property_readonly("overload", [](const Call& call) { return call.op.schema().overload_name(); })
      .def_property_readonly("structured", [](const Call& call) { return IsStructured(call.op); })
      .def("arguments", [](const Call& call) { return ToArguments(call.op, call.arguments); })
      .def("operands", Operands)
      .def("infer_structured", [](const Call& call) { return ToPython(InferStructured(call)); })
      .def("infer_on_meta", [](const Call& call) { return ToPython(InferOn(c10::kMeta, call)); })
      .def("infer_on_cpu", [](const Call& call) { return ToPython(InferOn(c10::kCPU, call)); });
}

}  // namespace torch_tpu
