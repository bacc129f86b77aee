#pragma once

namespace torch_tpu {

// Tells PyTorch that the device exists. From then on it is the process's accelerator.
void RegisterHooks();

}  // namespace torch_tpu
