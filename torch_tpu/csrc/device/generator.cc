#include "torch_tpu/csrc/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "torch_tpu/csrc/device/devices.h"
#include "torch_tpu/csrc/graph/capture.h"
#include "torch_tpu/csrc/graph/pending.h"
#include "torch_tpu/csrc/graph/spin_lock.h"

namespace torch_tpu {
namespace {

// Counter-based: a draw is a function of the seed and the offset. Its saved state is those two, as 16 bytes.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl(c10::Device(kTpu, device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "The state of a tpu generator has ", sizeof(State), " bytes, but got ",
                state.numel(), ". It cannot be set from another device's generator.");
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator NewGenerator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(ResolveDevice(c10::Device(kTpu, device)));
}

const at::Generator& DefaultGenerator(c10::DeviceIndex device) {
  static auto* const defaults = new std::array<at::Generator, kMaxDevices>;
  static c10::DeviceIndex count = 0;
  static c10::DeviceIndex last_current = 0;
  static SpinLock mutex;
  const std::lock_guard lock(mutex);
  if (count == 0) {
    (*defaults)[count++] = at::make_generator<Generator>(0);
    // The user may have called torch.manual_seed before the device was loaded.
    defaults->front().set_current_seed(at::detail::getDefaultCPUGenerator().current_seed());
  }
  // A spawned worker gains devices when it learns its rank. They go on from the generator that it has used so far.
  for (; count < DeviceCount(); ++count) {
    at::Generator& added = (*defaults)[count] = at::make_generator<Generator>(count);
    added.set_current_seed((*defaults)[last_current].current_seed());
    added.set_offset((*defaults)[last_current].get_offset());
  }
  last_current = std::min<c10::DeviceIndex>(CurrentDevice(), count - 1);
  TORCH_CHECK(device < count, "tpu:", static_cast<int>(device), " does not exist, so it has no generator.");
  return (*defaults)[device < 0 ? last_current : device];
}

std::pair<uint64_t, uint64_t> TakeDraws(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                                        uint64_t draws) {
  if (Capture* capture = Capture::Current()) {
    return {0, std::exchange(capture->random_offset, capture->random_offset + draws * kOffsetPerDraw)};
  }
  at::Generator source = generator && generator->defined() ? *generator : DefaultGenerator(device);
  TORCH_CHECK(source.device().type() == kTpu, "Expected a 'tpu' device type for generator but found '",
              source.device().type(), "'");
  const std::lock_guard lock(source.mutex());
  const uint64_t offset = source.get_offset();
  source.set_offset(offset + draws * kOffsetPerDraw);
  return {source.current_seed(), offset};
}

}  // namespace torch_tpu
