#pragma once

#include <atomic>
#include <mutex>
#include <thread>

namespace torch_tpu {

// For the short, rarely contended sections that every op passes through, where a mutex costs twice as much.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

}  // namespace torch_tpu
