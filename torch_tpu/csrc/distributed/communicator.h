#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace torch_tpu {

// One call of a c10d backend. Each kind of call fills in the fields that it has.
struct Request {
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> inputs;
  std::string reduction;
  std::optional<at::Tensor> factor;  // Of a pre-multiplied sum.
  int64_t peer = -1;                 // The root, or the other end of a transfer; -1 receives from any rank.
  int64_t tag = 0;
  std::vector<int64_t> output_splits;
  std::vector<int64_t> input_splits;
  std::chrono::milliseconds timeout{0};
};

// A send or a receive, which cannot be launched until the other end has been posted.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual bool Poll() = 0;
  virtual void Wait(std::chrono::milliseconds timeout) = 0;
  virtual int Peer() = 0;
};

// What serves one process group.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Returns null for a collective: once it is recorded, all that reads its outputs runs after it.
  virtual std::shared_ptr<Transfer> Run(const char* name, const Request& request) = 0;

  // That of a new group of these ranks of this one.
  virtual std::unique_ptr<Communicator> Split(const std::vector<int>& ranks, std::chrono::milliseconds timeout) = 0;
};

}  // namespace torch_tpu
