#include "torch_tpu/csrc/distributed/backend.h"

#include "torch_tpu/csrc/device/plain_dispatch.h"

namespace torch_tpu {
namespace {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Transfers = std::vector<std::shared_ptr<Transfer>>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As with NCCL, to wait is to order what follows after the call. The host does not wait for the device.
class Work final : public c10d::Work {
 public:
  Work(Tensors outputs, Transfers transfers) : outputs_(std::move(outputs)), transfers_(std::move(transfers)) {}

  bool isCompleted() override {
    const PlainDispatch plain;
    return std::ranges::all_of(transfers_, [](const auto& transfer) { return transfer->Poll(); });
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const PlainDispatch plain;
    for (const auto& transfer : transfers_) transfer->Wait(timeout);
    synchronize();
    return true;
  }

  int sourceRank() const override { return transfers_.empty() ? c10d::Work::sourceRank() : transfers_[0]->Peer(); }
  Tensors result() override { return outputs_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!transfers_.empty()) wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tensors outputs_;
  Transfers transfers_;
};

Request Reducing(const c10d::ReduceOp& op, Tensors outputs, Tensors inputs, int64_t root = -1) {
  static constexpr std::array kNames = {"sum", "avg", "product", "min", "max", "band", "bor", "bxor", "sum"};
  Request request{.outputs = std::move(outputs), .inputs = std::move(inputs), .reduction = kNames.at(op.op_)};
  request.peer = root;
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    TORCH_CHECK_VALUE(op.supplement_, "PREMUL_SUM needs a factor: use ReduceOp.PREMUL_SUM(factor).");
    const auto& by = static_cast<const c10d::PreMulSumSupplement&>(*op.supplement_);
    request.factor = by.tensor_factor.defined() ? by.tensor_factor : at::scalar_tensor(by.double_factor, at::kDouble);
  }
  return request;
}

// A rank other than the root gives no list.
Tensors OnlyList(const TensorLists& lists) {
  TORCH_CHECK_VALUE(lists.size() <= 1, "A process has one tpu chip, so it gives one list of tensors, not ",
                    lists.size(), ".");
  return lists.empty() ? Tensors() : lists[0];
}

class Backend final : public c10d::Backend {
 public:
  Backend(int rank, int size, std::chrono::milliseconds timeout, std::unique_ptr<Communicator> communicator)
      : c10d::Backend(rank, size),
        options_(c10::make_intrusive<Options>("tpu_dist", timeout)),
        communicator_(std::move(communicator)) {}

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}  // Every rank counts from zero.
  uint64_t getSequenceNumberForGroup() override { return calls_; }
  void shutdown() override { Run("shutdown", {}); }

  void startCoalescing() override { coalesced_.emplace(); }

  WorkPtr endCoalescing() override {
    return c10::make_intrusive<Work>(Tensors(), std::exchange(coalesced_, std::nullopt).value_or(Transfers()));
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return Run("broadcast", {.outputs = tensors, .inputs = tensors, .peer = options.rootRank}, options.timeout);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return Run("all_reduce", Reducing(options.reduceOp, tensors, tensors), options.timeout);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return Run("reduce", Reducing(options.reduceOp, tensors, tensors, options.rootRank), options.timeout);
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return Run("all_gather", {.outputs = OnlyList(outputs), .inputs = inputs}, options.timeout);
  }

  WorkPtr allgather_coalesced(TensorLists& by_rank, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    Tensors outputs;
    for (const Tensors& list : by_rank) outputs.insert(outputs.end(), list.begin(), list.end());
    return Run("all_gather", {.outputs = outputs, .inputs = inputs}, options.timeout);
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return Run("all_gather_single", {.outputs = {output}, .inputs = {input}}, options.timeout);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return Run("all_gather_single", {.outputs = outputs, .inputs = inputs}, options.timeout);
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return Run("gather", {.outputs = OnlyList(outputs), .inputs = inputs, .peer = options.rootRank}, options.timeout);
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return Run("scatter", {.outputs = outputs, .inputs = OnlyList(inputs), .peer = options.rootRank}, options.timeout);
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override {
    return Run("reduce_scatter", Reducing(options.reduceOp, outputs, OnlyList(inputs)), options.timeout);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return Run("reduce_scatter_single", Reducing(options.reduceOp, {output}, {input}), options.timeout);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return Run("reduce_scatter_single", Reducing(options.reduceOp, outputs, inputs), options.timeout);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return Run("all_to_all", {.outputs = outputs, .inputs = inputs}, options.timeout);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override {
    return Run("all_to_all_single",
               {.outputs = {output}, .inputs = {input}, .output_splits = output_splits, .input_splits = input_splits},
               options.timeout);
  }

  WorkPtr send(Tensors& tensors, int destination, int tag) override {
    return Run("send", {.inputs = tensors, .peer = destination, .tag = tag});
  }

  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    return Run("receive", {.outputs = tensors, .peer = source, .tag = tag});
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return recv(tensors, -1, tag); }
  WorkPtr barrier(const c10d::BarrierOptions& options) override { return Run("barrier", {}, options.timeout); }

 private:
  WorkPtr Run(const char* name, Request request, std::chrono::milliseconds timeout = kNoTimeout) {
    request.timeout = timeout > kNoTimeout ? timeout : options_->timeout;
    ++calls_;
    // Like every backend's, its writes are unseen by autograd and by the tensors' version counters.
    const PlainDispatch plain;
    Transfers transfers;
    if (std::shared_ptr<Transfer> transfer = communicator_->Run(name, request)) {
      transfers.push_back(transfer);
      if (coalesced_) coalesced_->push_back(transfer);
    }
    return c10::make_intrusive<Work>(std::move(request.outputs), std::move(transfers));
  }

  c10::intrusive_ptr<Options> options_;
  std::unique_ptr<Communicator> communicator_;
  std::optional<Transfers> coalesced_;
  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> MakeBackend(int rank, int size, std::chrono::milliseconds timeout,
                                              std::unique_ptr<Communicator> communicator) {
  return c10::make_intrusive<Backend>(rank, size, timeout, std::move(communicator));
}

}  // namespace torch_tpu
