#pragma once

#include "torch_tpu/csrc/aten/frontend.h"

// The one boxed kernel that serves every computing op.
namespace torch_tpu {

// As the backend's fallback, the kernel sees only ops that have no composite kernel. This gives it the named ops too,
// and those whose composite kernel would merely allocate an output and call the out= variant.
void RegisterKernels(const std::vector<std::string>& names);

// Asks the frontend again about every op, after it has learnt a new one.
void ForgetOps();

}  // namespace torch_tpu
