#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>

#include "torch_tpu/csrc/graph/spin_lock.h"

namespace torch_tpu {

// A bounded cache of what the frontend said. Plans are cheap to make again, so a full cache starts afresh.
template <typename Key, typename Plan, typename Bucket = std::hash<Key>>
class PlanCache {
 public:
  // `make` takes the GIL, so it runs outside the lock.
  template <typename Make>
  std::shared_ptr<const Plan> Get(const Key& key, const Make& make) {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    }
    auto plan = std::make_shared<const Plan>(make());
    const std::lock_guard lock(mutex_);
    if (plans_.size() >= kCapacity) plans_.clear();
    return plans_.emplace(key, std::move(plan)).first->second;
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    plans_.clear();
  }

 private:
  static constexpr size_t kCapacity = 1 << 14;
  SpinLock mutex_;
  ska::flat_hash_map<Key, std::shared_ptr<const Plan>, Bucket> plans_;
};

}  // namespace torch_tpu
