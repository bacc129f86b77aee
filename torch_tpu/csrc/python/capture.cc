// Lets Python record a function of placeholder tensors as a graph.
#include "torch_tpu/csrc/graph/capture.h"

#include <c10/util/strides.h>

#include "torch_tpu/csrc/aten/tensors.h"
#include "torch_tpu/csrc/device/generator.h"
#include "torch_tpu/csrc/device/plain_dispatch.h"
#include "torch_tpu/csrc/graph/graph.h"
#include "torch_tpu/csrc/graph/runtime.h"
#include "torch_tpu/csrc/python/bridge.h"

namespace torch_tpu {
namespace {

class Recording {
 public:
  explicit Recording(c10::DeviceIndex device) : device_(device) {}

  at::Tensor Placeholder(const at::Tensor& like) {
    const c10::DimVector strides = DenseStrides(like);
    const TypePtr type = DenseType(like.scalar_type(), like.sizes(), strides);
    placeholders_.push_back(c10::make_intrusive<Value>(type));
    return NewTensor(device_, {type, placeholders_.back()}, like.sizes(), strides);
  }

  bool Holds(const at::Tensor& placeholder, size_t index) const {
    return ReadContents(placeholder).value == placeholders_.at(index);
  }

  // Returns the graph; each output's view, offset and reference; and where each input comes from: a placeholder's
  // index, or a constant's bytes.
  py::tuple Finish(const std::vector<at::Tensor>& tensors) {
    graph_.emplace(device_, capture.nodes);
    py::list outputs;
    for (const at::Tensor& tensor : tensors) {
      const Contents contents = ReadContents(tensor);
      outputs.append(py::make_tuple(ToPython(View(tensor, contents.type)), tensor.storage_offset(),
                                    graph_->Refer(contents.value.get())));
    }
    ska::flat_hash_map<const Value*, py::object> origins;
    for (size_t i = 0; i < placeholders_.size(); ++i) origins[placeholders_[i].get()] = py::int_(i);
    for (const auto& [value, bytes] : capture.constants) origins[value.get()] = py::bytes(bytes);
    py::list inputs;
    for (const Value* input : graph_->inputs) {
      if (origins.count(input) == 0) Capture::Refuse("a tensor that is not among their arguments");
      inputs.append(origins[input]);
    }
    return py::make_tuple(py::cast(&*graph_, py::return_value_policy::reference), outputs, inputs);
  }

  Capture capture;

 private:
  c10::DeviceIndex device_;
  std::vector<ValuePtr> placeholders_;
  std::optional<Graph> graph_;
};

// All of the tensor's storage, in the shape in which it is held.
at::Tensor WholeStorage(const at::Tensor& tensor) {
  const TypePtr type = ReadContents(tensor).type;
  return NewTensor(tensor.device().index(), ReadContents(tensor), type->shape, c10::contiguous_strides(type->shape));
}

py::object WithRecording(c10::DeviceIndex device, const py::function& function) {
  GetRuntime();
  const PlainDispatch plain;
  Recording recording(device);
  return function(py::cast(&recording, py::return_value_policy::reference));
}

}  // namespace

void BindCapture(py::module_& module) {
  module.def("whole_storage", WholeStorage);
  module.def("with_recording", WithRecording);
  module.def("set_recomputing", [](bool recomputing) {
    if (Capture* capture = Capture::Current()) capture->recomputing = recomputing;
  });
  module.def("is_capturing", [] { return Capture::Current() != nullptr; });

  py::class_<Recording>(module, "Recording")
      .def_property_readonly("obstacle", [](const Recording& recording) { return recording.capture.obstacle; })
      .def_property_readonly("is_fallback", [](const Recording& recording) { return recording.capture.is_fallback; })
      .def_property_readonly(
          "draws", [](const Recording& recording) { return recording.capture.random_offset / kOffsetPerDraw; })
      .def("placeholder", &Recording::Placeholder)
      .def("holds", &Recording::Holds)
      .def("finish", &Recording::Finish);
}

}  // namespace torch_tpu
