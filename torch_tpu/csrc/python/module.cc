#include "torch_tpu/csrc/aten/kernel.h"
#include "torch_tpu/csrc/aten/record.h"
#include "torch_tpu/csrc/device/devices.h"
#include "torch_tpu/csrc/device/generator.h"
#include "torch_tpu/csrc/device/hooks.h"
#include "torch_tpu/csrc/graph/pending.h"
#include "torch_tpu/csrc/python/bridge.h"
#include "torch_tpu/csrc/python/distributed.h"

namespace torch_tpu {

PYBIND11_MODULE(_C, module) {
  const auto no_gil = py::call_guard<py::gil_scoped_release>();
  BindRuntime(module);
  BindFrontend(module);
  BindCapture(module);
  BindDistributed(module);

  module.def("install", [](py::object start) {
    Callback::SetStarter(std::move(start));
    RegisterHooks();
  });
  module.def("start", [] { GetRuntime(); });
  module.def("is_started", RuntimeStarted);
  module.def("in_bad_fork", InBadFork);
  module.def("register_kernels", RegisterKernels);
  module.def("forget_plans", ForgetPlans);

  module.def("set_devices", SetDevices);
  module.def("device_count", DeviceCount);
  module.def("current_device", CurrentDevice);
  module.def("resolve_device", [](c10::Device device) { return ResolveDevice(device); });
  module.def("default_generator", DefaultGenerator);

  module.def("flush", Flush, no_gil);
  module.def("synchronize", [](c10::DeviceIndex device) { Synchronize(device); }, no_gil);
  module.def("flush_backward", FlushBackward, no_gil);
  module.def("take_accumulating", TakeAccumulating);
  module.def("cut_before_forward", CutBeforeForward, no_gil);
  module.def("eager_mode", [] { return static_cast<int>(GetEagerMode()); });
  module.def("set_eager_mode", [](int mode) { SetEagerMode(static_cast<EagerMode>(mode)); });
  module.def("precision", GetPrecisionOverride);
  module.def("set_precision", SetPrecisionOverride);
}

}  // namespace torch_tpu
