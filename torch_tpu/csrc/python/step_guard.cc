// StepGuard for Python, which hands over an optimizer's containers as they are: a large model has thousands of tensors.
#include "torch_tpu/csrc/aten/step_guard.h"

#include <torch/csrc/autograd/python_variable.h>

#include "torch_tpu/csrc/python/bridge.h"

namespace torch_tpu {
namespace {

constexpr int kMaxDepth = 8;  // A container may hold itself.

uint64_t Within(uint64_t place, uint64_t key) {
  Hash hash;
  hash.Add(place);
  hash.Add(key);
  return hash.low;
}

// The device's tensors in nested dicts, lists and tuples, and inside wrapper subclasses such as DTensor.
void Collect(const py::handle& object, uint64_t place, StepGuard::Tensors& found, int depth) {
  if (depth > kMaxDepth) return;
  if (THPVariable_Check(object.ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    if (!tensor.key_set().has(c10::DispatchKey::Python)) {
      if (tensor.is_privateuseone() && tensor.has_storage() && tensor.storage().nbytes() > 0 && tensor.numel() > 0) {
        found.emplace_back(place, tensor);
      }
    } else if (py::hasattr(object, "__tensor_flatten__")) {
      const py::tuple flattened = object.attr("__tensor_flatten__")();
      const py::list names = flattened[0];
      for (const py::handle name : names) {
        Collect(py::getattr(object, name), Within(place, py::hash(name)), found, depth + 1);
      }
    }
  } else if (PyDict_Check(object.ptr())) {
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(object)) {
      const bool is_tensor = THPVariable_Check(key.ptr());
      Collect(value, Within(place, is_tensor ? reinterpret_cast<uintptr_t>(key.ptr()) : py::hash(key)), found,
              depth + 1);
    }
  } else if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    uint64_t index = 0;
    for (const py::handle item : object) Collect(item, Within(place, index++), found, depth + 1);
  }
}

StepGuard::Tensors Collect(const py::handle& object) {
  StepGuard::Tensors found;
  Collect(object, 0, found, 0);
  return found;
}

auto Describer(const py::function& describe) {
  return [&](bool chooses, const std::vector<TypePtr>& operands) {
    py::list types;
    for (const TypePtr& type : operands) types.append(ToPython(*type));
    const py::object signature = describe(chooses, types);
    return Signature{ToHash(signature.attr("structure_digest")), ToHash(signature.attr("digest")), ToHandle(signature)};
  };
}

}  // namespace

void BindStepGuard(py::module_& module) {
  py::class_<StepGuard>(module, "StepGuard")
      .def(py::init([](const py::handle& tensors) { return StepGuard(Collect(tensors)); }))
      .def("was_undone", &StepGuard::WasUndone)
      .def("watch",
           [](StepGuard& guard, const py::handle& gradients, const py::function& describe) {
             std::vector<at::Tensor> tensors;
             for (auto& [place, tensor] : Collect(gradients)) tensors.push_back(std::move(tensor));
             guard.Watch(tensors, Describer(describe));
           })
      .def("finish", [](StepGuard& guard, const py::handle& tensors, const py::function& describe) {
        guard.Finish(Collect(tensors), Describer(describe));
      });
}

}  // namespace torch_tpu
