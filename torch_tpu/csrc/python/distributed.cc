// A process group's communicator, which is Python, as the c10d backend sees it.
#include "torch_tpu/csrc/python/distributed.h"

#include <pybind11/chrono.h>

#include "torch_tpu/csrc/distributed/backend.h"

namespace torch_tpu {
namespace {

double Seconds(std::chrono::milliseconds time) { return std::chrono::duration<double>(time).count(); }

class PythonTransfer final : public Transfer {
 public:
  explicit PythonTransfer(py::object transfer) : transfer_(ToHandle(std::move(transfer))) {}

  bool Poll() override {
    const Callback callback;
    return FromHandle(transfer_).attr("poll")().cast<bool>();
  }

  void Wait(std::chrono::milliseconds timeout) override {
    const Callback callback;
    FromHandle(transfer_).attr("wait")(Seconds(timeout));
  }

  int Peer() override {
    const Callback callback;
    return FromHandle(transfer_).attr("peer").cast<int>();
  }

 private:
  Handle transfer_;
};

class PythonCommunicator final : public Communicator {
 public:
  explicit PythonCommunicator(py::object group) : group_(ToHandle(std::move(group))) {}

  std::shared_ptr<Transfer> Run(const char* name, const Request& request) override {
    const Callback callback;
    py::object transfer = FromHandle(group_).attr("run")(name, Request(request));
    return transfer.is_none() ? nullptr : std::make_shared<PythonTransfer>(std::move(transfer));
  }

  std::unique_ptr<Communicator> Split(const std::vector<int>& ranks, std::chrono::milliseconds timeout) override {
    const Callback callback;
    return std::make_unique<PythonCommunicator>(FromHandle(group_).attr("split")(ranks, Seconds(timeout)));
  }

 private:
  Handle group_;
};

}  // namespace

void BindDistributed(py::module_& module) {
  py::class_<Request>(module, "Request")
      .def_readonly("outputs", &Request::outputs)
      .def_readonly("inputs", &Request::inputs)
      .def_readonly("reduction", &Request::reduction)
      .def_readonly("factor", &Request::factor)
      .def_readonly("peer", &Request::peer)
      .def_readonly("tag", &Request::tag)
      .def_readonly("output_splits", &Request::output_splits)
      .def_readonly("input_splits", &Request::input_splits)
      .def_property_readonly("timeout", [](const Request& request) { return Seconds(request.timeout); });

  // PyTorch expects the last two of a backend that can be split. It has no options, and a rank left out has no part.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](int rank, int size, std::chrono::milliseconds timeout, py::object group) {
        return c10::make_intrusive<Backend>(rank, size, timeout,
                                            std::make_unique<PythonCommunicator>(std::move(group)));
      }))
      .def_property_readonly("options", [](const Backend& /*backend*/) { return py::none(); })
      .def("perform_nocolor_split", [](const Backend& /*backend*/, const py::object& /*device*/) {});
}

}  // namespace torch_tpu
