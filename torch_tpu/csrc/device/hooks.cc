#include "torch_tpu/csrc/device/hooks.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "torch_tpu/csrc/device/devices.h"
#include "torch_tpu/csrc/device/generator.h"
#include "torch_tpu/csrc/device/storage.h"
#include "torch_tpu/csrc/graph/runtime.h"

namespace torch_tpu {
namespace {

// PJRT stages transfers itself, so pinned memory is ordinary memory that answers yes to is_pinned().
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& Get() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  at::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    const std::lock_guard lock(mutex_);
    if (data != nullptr) sizes_[reinterpret_cast<uintptr_t>(data)] = nbytes;
    return {data, data, Free, c10::kCPU};
  }

  bool Holds(const void* data) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const std::lock_guard lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return false;
    const auto [start, size] = *std::prev(after);
    return address < start + size;
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void Free(void* data) {
    if (!InBadFork()) {  // Another thread may have held the mutex at the fork.
      const std::lock_guard lock(Get().mutex_);
      Get().sizes_.erase(reinterpret_cast<uintptr_t>(data));
    }
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return RuntimeStarted(); }
  c10::DeviceIndex deviceCount() const override { return DeviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return CurrentDevice(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override { return exchangeDevice(device); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return c10::impl::getDeviceGuardImpl(kTpu)->exchangeDevice({kTpu, device}).index();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override { return DefaultGenerator(device); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return NewGenerator(device); }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::Get().Holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::Get(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    ResizeStorage(storage, nbytes);
  }
};

}  // namespace

void RegisterHooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kTpu, &PinnedAllocator::Get());
}

}  // namespace torch_tpu
