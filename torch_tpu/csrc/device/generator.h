#pragma once

#include <ATen/core/Generator.h>

namespace torch_tpu {

// What one draw adds to a generator's offset. CUDA's offsets are multiples of 4 too, and DTensor relies on it.
constexpr uint64_t kOffsetPerDraw = 4;

const at::Generator& DefaultGenerator(c10::DeviceIndex device);
at::Generator NewGenerator(c10::DeviceIndex device);

// Takes `draws` from the generator, or from the device's default one. Returns the seed and the first's offset.
std::pair<uint64_t, uint64_t> TakeDraws(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                                        uint64_t draws);

}  // namespace torch_tpu
