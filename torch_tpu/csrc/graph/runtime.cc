#include "torch_tpu/csrc/graph/runtime.h"

#include <pthread.h>

namespace torch_tpu {
namespace {

Runtime* installed = nullptr;
std::atomic<bool> started = false;
bool forked = false;

}  // namespace

void SetRuntime(Runtime* runtime) {
  installed = runtime;
  pthread_atfork(nullptr, nullptr, [] { forked = started; });
}

Runtime& GetRuntime() {
  TORCH_CHECK(!forked,
              "The tpu device cannot be used in a process forked after its first use. Start the process with "
              "multiprocessing's 'spawn' method, or keep its tensors on the CPU.");
  if (!started.load(std::memory_order_acquire)) {
    TORCH_CHECK(installed != nullptr, "The tpu device has no runtime: import torch_tpu first.");
    installed->Start();
    started = true;
  }
  return *installed;
}

bool RuntimeStarted() { return started; }
bool InBadFork() { return forked; }

}  // namespace torch_tpu
