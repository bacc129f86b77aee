#pragma once

#include <atomic>

#include "torch_tpu/csrc/graph/value.h"

namespace torch_tpu {

// If set, it is called with the first result of each op, on the op's own thread, before the op joins the pending graph.
inline std::atomic<void (*)(const Value*)> op_observer = nullptr;

}  // namespace torch_tpu
