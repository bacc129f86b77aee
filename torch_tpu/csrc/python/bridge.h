#pragma once

#include <ATen/record_function.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "torch_tpu/csrc/graph/view.h"

// What the parts of the extension module share.
namespace torch_tpu {

namespace py = pybind11;

// Dropping the handle only queues the object; the next Callback releases it, under the GIL.
Handle ToHandle(py::object object);
py::handle FromHandle(const Handle& handle);

// The scope of a call into Python: it holds the GIL, and keeps Dynamo from tracing our frames.
class Callback {
 public:
  Callback();
  ~Callback();
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  // The function that starts the runtime and returns it: see runtime/protocol.py.
  static void SetStarter(py::object start);
  static void Replace(py::object runtime);
  py::handle runtime() const;

 private:
  py::gil_scoped_acquire gil_;
  py::object frame_hook_;
  at::RecordFunctionGuard profiled_;  // PlainDispatch hides our ops from the profiler, but not the runtime's spans.
};

py::tuple ToTuple(c10::IntArrayRef values);
py::tuple ToPython(const ArrayType& type);
py::tuple ToPython(const View& view);
py::bytes ToPython(const Hash& hash);
Hash ToHash(const py::handle& digest);

void BindRuntime(py::module_& module);
void BindLaunch(py::module_& module);
void BindStepGuard(py::module_& module);
void BindFrontend(py::module_& module);
void BindCapture(py::module_& module);

}  // namespace torch_tpu
