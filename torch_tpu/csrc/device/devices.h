#pragma once

#include <c10/core/Device.h>

#include <optional>

// Which devices there are, and which one each thread is on. None of this starts the runtime.
namespace torch_tpu {

constexpr c10::DeviceType kTpu = c10::DeviceType::PrivateUse1;

// `owned` is the only index that this process may use, or -1 if it may use them all.
void SetDevices(c10::DeviceIndex count, c10::DeviceIndex owned);
c10::DeviceIndex DeviceCount();
c10::DeviceIndex CurrentDevice();

// The index that `device` names, the current one if it has none. Raises if this process has no such device.
c10::DeviceIndex ResolveDevice(std::optional<c10::Device> device);

}  // namespace torch_tpu
