#pragma once

#include "torch_tpu/csrc/graph/node.h"

// Where to cut long runs of nodes. Positions follow from content, so each turn of a loop gets the same programs.
namespace torch_tpu {

// Where the parts after the first start, in nodes that must all run now. Only a long, tight loop is divided.
std::vector<size_t> CutsOfFinishedRun(const Nodes& nodes);

// Where the parts end, in nodes that have outgrown their bound. What follows the last part stays pending.
std::vector<size_t> CutsOfGrowingRun(const Nodes& nodes);

}  // namespace torch_tpu
