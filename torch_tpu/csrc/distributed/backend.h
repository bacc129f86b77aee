#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch_tpu/csrc/distributed/communicator.h"

namespace torch_tpu {

// A process group that is written in Python can serve neither the c10d ops nor the coalescing manager. This one can.
c10::intrusive_ptr<c10d::Backend> MakeBackend(int rank, int size, std::chrono::milliseconds timeout,
                                              std::unique_ptr<Communicator> communicator);

}  // namespace torch_tpu
