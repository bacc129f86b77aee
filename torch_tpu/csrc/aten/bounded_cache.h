#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>

#include "torch_tpu/csrc/graph/spin_lock.h"

namespace torch_tpu {

// Remembers the frontend's answers, up to a count and a size. They can be asked for again, so a full cache starts
// afresh.
template <typename Key, typename Entry, typename Bucket = std::hash<Key>>
class BoundedCache {
 public:
  // `make` takes the GIL, so it runs outside the lock.
  template <typename Make>
  std::shared_ptr<const Entry> Get(const Key& key, const Make& make) {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
    }
    auto entry = std::make_shared<const Entry>(make());
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= kMaxEntries || nbytes_ > kMaxBytes) ClearLocked();
    if constexpr (requires { entry->nbytes; }) nbytes_ += entry->nbytes;
    return entries_.emplace(key, std::move(entry)).first->second;
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    ClearLocked();
  }

 private:
  void ClearLocked() {
    entries_.clear();
    nbytes_ = 0;
  }

  static constexpr size_t kMaxEntries = 1 << 14;
  static constexpr size_t kMaxBytes = size_t{1} << 30;
  SpinLock mutex_;
  size_t nbytes_ = 0;
  ska::flat_hash_map<Key, std::shared_ptr<const Entry>, Bucket> entries_;
};

}  // namespace torch_tpu
