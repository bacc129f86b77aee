#pragma once

#include <c10/util/Exception.h>

#include <string>

#include "torch_tpu/csrc/graph/node.h"

namespace torch_tpu {

// While one exists, the nodes that its thread records go to it and are not run. That is how a decomposition, or a
// graph from torch.compile, becomes the body of a single node.
class Capture {
 public:
  Capture() : outer_(current_) { current_ = this; }
  ~Capture() { current_ = outer_; }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  static Capture* Current() { return current_; }

  // Abandons the capture, if there is one, because of something that cannot be recorded.
  static void Refuse(const std::string& obstacle, bool is_fallback = false) {
    if (current_ == nullptr) return;
    current_->obstacle = obstacle;
    current_->is_fallback = is_fallback;
    TORCH_CHECK(false, "Ops on the tpu device cannot be recorded as one graph because of ", obstacle, ".");
  }

  Nodes nodes;
  std::vector<std::pair<ValuePtr, std::string>> constants;  // Host data that was moved to the device, as bytes.
  uint64_t random_offset = 0;                               // From that of the node whose body this is.
  bool recomputing = false;
  std::string obstacle;
  bool is_fallback = false;  // The obstacle is an op that only the CPU can run.
  std::string checked_op;    // An op whose structured kernel is being run for its checks and outputs alone.

 private:
  static inline thread_local Capture* current_ = nullptr;
  Capture* outer_;
};

}  // namespace torch_tpu
