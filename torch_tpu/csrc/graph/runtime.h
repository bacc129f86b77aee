#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/FunctionRef.h>

#include "torch_tpu/csrc/graph/graph.h"

namespace torch_tpu {

// What holds buffers and runs programs. Each call may take the GIL, so none is made under the graph's lock.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual void Start() = 0;

  // A buffer with a copy of the bytes at `data`.
  virtual Handle Upload(c10::DeviceIndex device, const ArrayType& type, const void* data) = 0;
  // The bytes that the device can hold.
  virtual size_t Capacity(c10::DeviceIndex device) = 0;
  // Frees what dropped handles still hold.
  virtual void Collect() = 0;
  // Calls `wait`, letting other Python threads run meanwhile.
  virtual void WithoutGil(c10::function_ref<void()> wait) = 0;

  // The rest are called under the launch lock.
  virtual void Run(Graph& graph) = 0;
  // Waits for all that was launched, and raises the first fault that has not been raised yet.
  virtual void Wait() = 0;
  // These two raise the error of a lost value.
  virtual void Download(const Value& value, void* data) = 0;
  virtual Handle Transfer(const Value& value, c10::DeviceIndex device) = 0;
};

void SetRuntime(Runtime* runtime);

// Starts the runtime at first use. In a child forked after that, it raises.
Runtime& GetRuntime();

bool RuntimeStarted();
bool InBadFork();

}  // namespace torch_tpu
