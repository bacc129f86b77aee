#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_tpu {

// A streaming 128-bit hash. It has no per-process seed, and is wide enough to stand in for the key itself.
struct Hash {
  uint64_t low = 0x243f6a8885a308d3;
  uint64_t high = 0x13198a2e03707344;

  // Each step permutes the state for a given word, so no word can erase what came before it.
  void Add(uint64_t word) {
    low ^= word;
    high += Fold(low ^ 0xa4093822299f31d0, 0x9e3779b97f4a7c15);
    low += Fold(high ^ 0x082efa98ec4e6c89, 0xd1b54a32d192ed03);
  }

  void Add(const Hash& other) {
    Add(other.low);
    Add(other.high);
  }

  template <typename Range>
  void AddAll(const Range& words) {
    Add(words.size());
    for (const auto word : words) Add(static_cast<uint64_t>(word));
  }

  bool operator==(const Hash&) const = default;

  struct Bucket {
    size_t operator()(const Hash& hash) const { return hash.low; }
  };

 private:
  static uint64_t Fold(uint64_t a, uint64_t b) {
    const __uint128_t product = static_cast<__uint128_t>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
};

}  // namespace torch_tpu
