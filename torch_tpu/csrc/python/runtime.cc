// The runtime, which is Python, as the graph layer sees it; and graphs as Python sees them.
#include "torch_tpu/csrc/graph/runtime.h"

#include "torch_tpu/csrc/aten/observer.h"
#include "torch_tpu/csrc/device/set_aside.h"
#include "torch_tpu/csrc/python/bridge.h"

namespace torch_tpu {
namespace {

class PythonRuntime final : public Runtime {
 public:
  void Start() override { Callback().backend(); }
  void Collect() override { const Callback callback; }
  void Wait() override { Callback().backend().attr("wait")(); }
  size_t Capacity(c10::DeviceIndex device) override {
    return Callback().backend().attr("capacity")(device).cast<size_t>();
  }
  void Run(Graph& graph) override {
    Callback().backend().attr("run")(py::cast(&graph, py::return_value_policy::reference));
  }

  Handle Upload(c10::DeviceIndex device, const ArrayType& type, const void* data) override {
    const Callback callback;
    return ToHandle(callback.backend().attr("upload")(device, type.dtype, ToTuple(type.shape),
                                                      py::memoryview::from_memory(data, type.nbytes)));
  }

  void Download(const Value& value, void* data) override {
    const Callback callback;
    callback.backend().attr("download")(FromHandle(value.handle()),
                                        py::memoryview::from_memory(data, value.type()->nbytes));
  }

  Handle Transfer(const Value& value, c10::DeviceIndex device) override {
    const Callback callback;
    return ToHandle(callback.backend().attr("transfer")(FromHandle(value.handle()), device));
  }

  void WithoutGil(c10::function_ref<void()> wait) override {
    std::optional<py::gil_scoped_release> release;
    if (PyGILState_Check() != 0) release.emplace();
    wait();
  }
};

// The values that a launch read and wrote, so that a fault found later reaches them. It keeps no buffer alive.
struct Trail {
  using Values = std::vector<c10::weak_intrusive_ptr<Value>>;

  static void Add(Values& values, Value* value) { values.emplace_back(ValuePtr::reclaim_copy(value)); }

  static std::vector<uintptr_t> Ids(const Values& values) {
    std::vector<uintptr_t> ids;
    for (const auto& value : values) ids.push_back(reinterpret_cast<uintptr_t>(value._unsafe_get_target()));
    return ids;
  }

  Values inputs;
  Values outputs;
  py::object status = py::none();
};

// The order of a program's arguments and results, converted once.
struct Ports {
  std::vector<size_t> inputs;
  std::vector<size_t> outputs;
  py::object handlers = py::none();  // jaxlib's makers of each output's array, once known: ten times quicker.
};

// All in one call, with no Python code in between, so that Ctrl-C cannot come between donating and settling.
py::list Launch(Graph& graph, const py::handle& execute, const Ports& ports, const py::list& scalars, Trail& trail) {
  py::list arguments;
  for (const size_t input : ports.inputs) arguments.append(FromHandle(graph.inputs.at(input)->handle()));
  for (const py::handle scalar : scalars) arguments.append(scalar);
  const py::object results = execute(arguments);
  py::list outputs;
  if (ports.handlers.is_none()) {
    const py::list all = results.attr("disassemble_into_single_device_arrays")();
    for (const py::handle shards : all) outputs.append(shards[py::int_(0)]);
  } else {
    outputs = results.attr("consume_with_handlers")(ports.handlers);
  }

  for (Value* input : graph.inputs) Trail::Add(trail.inputs, input);
  for (size_t i = 0; i < ports.outputs.size(); ++i) {
    Value* result = graph.results.at(ports.outputs[i]);
    result->Settle(Value::State::kReady, ToHandle(outputs[i]));
    Trail::Add(trail.outputs, result);
  }
  trail.status = outputs[ports.outputs.size()];
  graph.done = true;
  return outputs;
}

void Fail(Graph& graph, py::object fault) {
  const Handle handle = ToHandle(std::move(fault));
  for (Value* result : graph.results) result->Settle(Value::State::kLost, handle);
  graph.done = true;
}

template <typename T>
py::bytes Bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::vector<uintptr_t> StorageIds(const std::vector<Value*>& values) {
  std::vector<uintptr_t> ids;
  ids.reserve(values.size());
  for (const Value* value : values) ids.push_back(value->storage_id);
  return ids;
}

std::vector<uintptr_t> ResultIds(const Graph& graph) {
  std::vector<uintptr_t> ids;
  ids.reserve(graph.results.size());
  for (const Value* value : graph.results) ids.push_back(reinterpret_cast<uintptr_t>(value));
  return ids;
}

// None stands for a value that has not been computed.
py::list Buffers(const std::vector<Value*>& values) {
  py::list buffers;
  for (const Value* value : values) buffers.append(value->handle() ? FromHandle(value->handle()) : py::none());
  return buffers;
}

void NoteOp(const Value* result) { Callback().backend().attr("note_op")(reinterpret_cast<uintptr_t>(result)); }

// `make` gives the handle of a stand-in, from its dtype and shape.
void SetAside(const py::function& make) {
  for (const ValuePtr& value : SetContentsAside()) {
    value->Settle(Value::State::kReady, ToHandle(make(*ToPython(*value->type()))));
  }
}

py::list Signatures(const Graph& graph) {
  py::list signatures;
  for (const Node& node : graph.nodes) signatures.append(FromHandle(node.signature->payload));
  return signatures;
}

py::bytes Recomputed(const Graph& graph) {
  std::string flags;
  for (const Node& node : graph.nodes) flags.push_back(static_cast<char>(node.recomputed));
  return flags;
}

}  // namespace

void BindRuntime(py::module_& module) {
  SetRuntime(new PythonRuntime);
  module.attr("UNDEFINED") = Graph::kUndefined;

  module.def("set_contents_aside", SetAside);
  module.def("restore_contents", RestoreContents);
  module.def("observe_ops", [](bool observed) { op_observer = observed ? NoteOp : nullptr; });

  py::class_<Ports>(module, "Ports")
      .def(py::init<std::vector<size_t>, std::vector<size_t>>())
      .def_readwrite("handlers", &Ports::handlers);

  py::class_<Trail>(module, "Trail")
      .def(py::init<>())
      .def_readonly("status", &Trail::status)
      .def("input_ids", [](const Trail& trail) { return Trail::Ids(trail.inputs); })
      .def("output_ids", [](const Trail& trail) { return Trail::Ids(trail.outputs); })
      .def("lose", [](const Trail& trail, size_t output, py::object fault) {
        if (const ValuePtr value = trail.outputs.at(output).lock()) {
          value->Settle(Value::State::kLost, ToHandle(std::move(fault)));
        }
      });

  py::class_<Graph>(module, "Graph")
      .def_readonly("device", &Graph::device)
      .def_property_readonly("structure", [](const Graph& graph) { return ToPython(graph.structure); })
      .def_property_readonly("shapes", [](const Graph& graph) { return ToPython(graph.shapes); })
      .def_property_readonly("ints", [](const Graph& graph) { return Bytes(graph.ints); })
      .def_property_readonly("floats", [](const Graph& graph) { return Bytes(graph.floats); })
      .def_property_readonly(
          "narrow_floats", [](const Graph& graph) { return Bytes<float>({graph.floats.begin(), graph.floats.end()}); })
      .def_property_readonly("live", [](const Graph& graph) { return py::bytes(graph.live); })
      .def_property_readonly("donatable", [](const Graph& graph) { return py::bytes(graph.donatable); })
      .def("operands", [](const Graph& graph) { return graph.operands; })
      .def("signatures", Signatures)
      .def("recomputed", Recomputed)
      .def("input_storages", [](const Graph& graph) { return StorageIds(graph.inputs); })
      .def("result_storages", [](const Graph& graph) { return StorageIds(graph.results); })
      .def("input_buffers", [](const Graph& graph) { return Buffers(graph.inputs); })
      .def("result_buffers", [](const Graph& graph) { return Buffers(graph.results); })
      .def("result_ids", ResultIds)
      .def("launch", Launch)
      .def("fail", Fail)
      .def("skip", [](Graph& graph) { graph.done = true; })
      .def("split", [](Graph& graph, std::vector<size_t> starts) { graph.splits = std::move(starts); });
}

}  // namespace torch_tpu
