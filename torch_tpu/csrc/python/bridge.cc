#include "torch_tpu/csrc/python/bridge.h"

#include <cstring>

namespace torch_tpu {
namespace {

// A lock-free stack, so that dropping a handle is safe on any thread, under any lock, and after a fork.
struct Dropped {
  PyObject* object;
  Dropped* next;
};
std::atomic<Dropped*> dropped = nullptr;

void Drop(void* object) {
  auto* entry = new Dropped{static_cast<PyObject*>(object), dropped.load()};
  while (!dropped.compare_exchange_weak(entry->next, entry)) {
  }
}

void ReleaseDropped() {
  for (Dropped* entry = dropped.exchange(nullptr); entry != nullptr;) {
    Py_DECREF(entry->object);
    delete std::exchange(entry, entry->next);
  }
}

// These are leaked: they are needed until the interpreter is gone.
py::handle starter;
py::handle current_runtime;
py::handle set_eval_frame;

}  // namespace

Handle ToHandle(py::object object) { return {object.release().ptr(), Drop}; }
py::handle FromHandle(const Handle& handle) { return static_cast<PyObject*>(handle.get()); }

Callback::Callback() : frame_hook_(set_eval_frame(py::none())) { ReleaseDropped(); }

Callback::~Callback() {
  if (frame_hook_.is_none()) return;
  const py::error_scope keep_error;
  Py_XDECREF(PyObject_CallOneArg(set_eval_frame.ptr(), frame_hook_.ptr()));
}

void Callback::SetStarter(py::object start) {
  starter = start.release();
  set_eval_frame =
      py::object(py::module_::import("torch._C").attr("_dynamo").attr("eval_frame").attr("set_eval_frame")).release();
}

void Callback::Replace(py::object runtime) { std::exchange(current_runtime, runtime.release()).dec_ref(); }

py::handle Callback::runtime() const {
  if (!current_runtime) current_runtime = starter().release();
  return current_runtime;
}

py::tuple ToTuple(c10::IntArrayRef values) {
  py::tuple tuple(values.size());
  for (size_t i = 0; i < values.size(); ++i) tuple[i] = values[i];
  return tuple;
}

py::tuple ToPython(const ArrayType& type) { return py::make_tuple(type.dtype, ToTuple(type.shape)); }

py::tuple ToPython(const View& view) {
  return py::make_tuple(view.dtype, ToTuple(view.sizes), ToTuple(view.strides), view.conjugated, view.negated,
                        view.storage->dtype, ToTuple(view.storage->shape), ToTuple(view.periods));
}

py::bytes ToPython(const Hash& hash) { return {reinterpret_cast<const char*>(&hash), sizeof(hash)}; }

Hash ToHash(const py::handle& digest) {
  const auto bytes = digest.cast<std::string>();
  TORCH_CHECK(bytes.size() == sizeof(Hash), "A digest must have ", sizeof(Hash), " bytes.");
  Hash hash;
  std::memcpy(static_cast<void*>(&hash), bytes.data(), sizeof(hash));
  return hash;
}

}  // namespace torch_tpu
