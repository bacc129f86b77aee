#pragma once

#include <atomic>

namespace torch_tpu {

// Whether a forward pass that meets a pending parameter cuts the graph. spmd_safe turns this off: FSDP gathers each
// layer's parameters within the step, and their collectives can overlap only what is in the same program.
inline std::atomic<bool> cuts_at_pending_parameters = true;

}  // namespace torch_tpu
