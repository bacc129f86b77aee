// Runs a graph's programs one after another, with no Python in between, so that Ctrl-C cannot come between a program
// taking its donated inputs and its outputs being put away.
#include "torch_tpu/csrc/graph/graph.h"
#include "torch_tpu/csrc/python/bridge.h"

namespace torch_tpu {
namespace {

// One call of a program. Its numbers are indices into the launch's table of buffers.
struct ProgramCall {
  py::object execute;
  py::object handlers;  // jaxlib's makers of each output's array, ten times quicker than None.
  std::vector<size_t> arguments;
  std::vector<size_t> outputs;
  std::vector<size_t> released;                    // No later call reads them.
  std::vector<std::pair<size_t, size_t>> results;  // A live result of the graph, and its index in the table.
};

struct CallSequence {
  std::vector<ProgramCall> calls;
  size_t table_size;
};

// A graph from its first program's dispatch to its last one's end. It remembers which values the graph read and wrote,
// so that a fault found later reaches them, but keeps none of their buffers alive.
class Launch {
 public:
  using WeakValue = c10::weak_intrusive_ptr<Value>;

  Launch(std::shared_ptr<CallSequence> sequence, const py::list& arguments)
      : sequence_(std::move(sequence)), table_(sequence_->table_size) {
    for (size_t i = 0; i < arguments.size(); ++i) table_.at(i) = arguments[i];
  }

  void Take(Graph& graph) {
    inputs_.reserve(graph.inputs.size());
    for (Value* input : graph.inputs) inputs_.emplace_back(ValuePtr::reclaim_copy(input));
    for (const ProgramCall& call : sequence_->calls) {
      for (const auto& [result, index] : call.results) {
        outputs_.emplace_back(ValuePtr::reclaim_copy(graph.results.at(result)));
        graph.results[result]->Settle(Value::State::kQueued, {});
      }
    }
    is_taken = graph.is_taken = true;
  }

  // After an exception, it would go on with the call that raised.
  void Dispatch() {
    for (; dispatched < sequence_->calls.size(); ++dispatched) Call(sequence_->calls[dispatched]);
    table_.clear();
  }

  void Lose(size_t output, py::object fault) {
    if (const ValuePtr value = outputs_.at(output).lock())
      value->Settle(Value::State::kLost, ToHandle(std::move(fault)));
  }

  static std::vector<uintptr_t> Ids(const std::vector<WeakValue>& values) {
    std::vector<uintptr_t> ids;
    ids.reserve(values.size());
    for (const WeakValue& value : values) ids.push_back(reinterpret_cast<uintptr_t>(value._unsafe_get_target()));
    return ids;
  }
  std::vector<uintptr_t> InputIds() const { return Ids(inputs_); }
  std::vector<uintptr_t> OutputIds() const { return Ids(outputs_); }

  py::list OutputBuffers() const {
    py::list buffers;
    for (const WeakValue& output : outputs_) {
      const ValuePtr value = output.lock();
      buffers.append(value && value->handle() ? FromHandle(value->handle()) : py::none());
    }
    return buffers;
  }

  bool is_taken = false;
  size_t dispatched = 0;
  py::list statuses;  // Each call's last output.

 private:
  void Call(const ProgramCall& call) {
    py::list arguments(call.arguments.size());
    for (size_t i = 0; i < call.arguments.size(); ++i) arguments[i] = table_[call.arguments[i]];
    const py::object results = call.execute(arguments);
    const bool has_handlers = !call.handlers.is_none();
    const py::list outputs = has_handlers ? results.attr("consume_with_handlers")(call.handlers)
                                          : results.attr("disassemble_into_single_device_arrays")();
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      table_[call.outputs[i]] = has_handlers ? py::object(outputs[i]) : py::object(outputs[i][py::int_(0)]);
    }
    statuses.append(table_[call.outputs.back()]);
    for (const auto& [result, index] : call.results) {
      if (const ValuePtr value = outputs_[settled_++].lock())
        value->Settle(Value::State::kReady, ToHandle(table_[index]));
    }
    for (const size_t index : call.released) table_[index] = py::object();
  }

  std::shared_ptr<CallSequence> sequence_;
  std::vector<py::object> table_;
  std::vector<WeakValue> inputs_;
  std::vector<WeakValue> outputs_;  // In the order of the calls' `results`.
  size_t settled_ = 0;
};

}  // namespace

void BindLaunch(py::module_& module) {
  using Indices = std::vector<size_t>;
  py::class_<ProgramCall>(module, "ProgramCall")
      .def(py::init<py::object, py::object, Indices, Indices, Indices, std::vector<std::pair<size_t, size_t>>>());
  py::class_<CallSequence, std::shared_ptr<CallSequence>>(module, "CallSequence")
      .def(py::init<std::vector<ProgramCall>, size_t>())
      .def("set_execute", [](CallSequence& sequence, size_t call, py::object execute) {
        sequence.calls.at(call).execute = std::move(execute);
      });
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::shared_ptr<CallSequence>, const py::list&>())
      .def_readonly("is_taken", &Launch::is_taken)
      .def_readonly("dispatched", &Launch::dispatched)
      .def_readonly("statuses", &Launch::statuses)
      .def("take", &Launch::Take)
      .def("dispatch", &Launch::Dispatch)
      .def("lose", &Launch::Lose)
      .def("input_ids", &Launch::InputIds)
      .def("output_ids", &Launch::OutputIds)
      .def("output_buffers", &Launch::OutputBuffers);
}

}  // namespace torch_tpu
