#pragma once

#include <vector>

#include "torch_tpu/csrc/graph/value.h"

// What torch.tpu.plan needs of the storages. Nothing may be pending at either call.
namespace torch_tpu {

// Puts away what every storage holds. Returns the values that they hold instead, for the caller to settle.
std::vector<ValuePtr> SetContentsAside();

// Gives the storages back what they held. Reading any that was made in between raises, until it is overwritten.
void RestoreContents();

}  // namespace torch_tpu
