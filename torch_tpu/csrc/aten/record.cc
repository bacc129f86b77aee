#include "torch_tpu/csrc/aten/record.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch_tpu/csrc/aten/arguments.h"
#include "torch_tpu/csrc/aten/copy.h"
#include "torch_tpu/csrc/aten/observer.h"
#include "torch_tpu/csrc/aten/parameter_cuts.h"
#include "torch_tpu/csrc/aten/plan_cache.h"
#include "torch_tpu/csrc/aten/tensors.h"
#include "torch_tpu/csrc/device/generator.h"
#include "torch_tpu/csrc/graph/capture.h"
#include "torch_tpu/csrc/graph/pending.h"

namespace torch_tpu {
namespace {

auto* const call_plans = new PlanCache<Hash, CallPlan, Hash::Bucket>;
std::atomic<int> precision_override = -1;

int Precision() {
  if (const int precision = precision_override; precision >= 0) return precision;
  // set_float32_matmul_precision sets this too, and unlike its getter this one never raises.
  switch (at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL)) {
    case at::Float32Precision::BF16:
      return 0;
    case at::Float32Precision::TF32:
      return 1;
    default:
      return 2;
  }
}

void PushReturns(const CallPlan& plan, c10::ArrayRef<at::Tensor> results, size_t argument_count, Stack& stack) {
  const size_t first = stack.size() - argument_count;
  const at::Tensor* next = results.begin();
  for (const CallPlan::Return& value : plan.returns) {
    switch (value.kind) {
      case CallPlan::Return::Kind::kConstant:
        stack.push_back(value.constant);
        break;
      case CallPlan::Return::Kind::kResult:
        stack.emplace_back(*next++);
        break;
      case CallPlan::Return::Kind::kResults:
        stack.emplace_back(c10::List<at::Tensor>(c10::ArrayRef<at::Tensor>(next, value.number)));
        next += value.number;
        break;
      case CallPlan::Return::Kind::kArgument:
        stack.push_back(c10::IValue(stack[first + value.number]));
        break;
    }
  }
  const auto begin = stack.begin() + static_cast<ptrdiff_t>(first);
  stack.erase(begin, begin + static_cast<ptrdiff_t>(argument_count));
}

}  // namespace

void SetPrecisionOverride(int precision) { precision_override = precision; }
int GetPrecisionOverride() { return precision_override; }

std::shared_ptr<const CallPlan> FindCallPlan(const Hash& key, c10::function_ref<CallPlan()> make) {
  return call_plans->Get(key, make);
}

void ForgetCallPlans() { call_plans->Clear(); }

void CutBeforeForward(const at::Tensor& input) {
  if (!input.requires_grad() || !c10::GradMode::is_enabled() || torch::autograd::get_current_graph_task_id() != -1 ||
      Capture::Current() != nullptr) {
    return;
  }
  const at::TensorBase& base = input.is_view() ? input._base() : input;
  const auto is_pending = [&] {
    const ValuePtr value = ReadContents(input).value;
    return value && value->state() == Value::State::kPending;
  };
  // A parameter is pending when it was just initialised, or just updated by hand.
  if (cuts_at_pending_parameters && base.is_leaf() && is_pending()) {
    Flush(input.device().index());
  } else {
    NoteForward(input.device().index());
  }
}

std::shared_ptr<const CallPlan> Record(const c10::OperatorHandle& op, const OpPlan& op_plan, c10::DeviceIndex device,
                                       Stack& stack) {
  const size_t count = op_plan.uses.size();
  GatherOnDevice(op, std::span(stack).last(count), device);
  Arguments arguments(op_plan, torch::jit::last(stack, count));
  for (const at::Tensor* tensor : arguments.tensors) CutBeforeForward(*tensor);

  const int precision = op_plan.reads_precision ? Precision() : 0;
  arguments.key.Add(std::hash<c10::OperatorHandle>()(op));
  arguments.key.Add(static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()) << 8 | precision);
  auto plan = FindCallPlan(arguments.key, [&] {
    Call call{op, torch::jit::last(stack, count), device, {}, {}, precision};
    const Arguments filling_in(op_plan, call.arguments, &call);
    return GetFrontend().PlanCall(call);
  });
  if (plan->kind != OpPlan::Kind::kRecord) return plan;

  Node& node = arguments.node;
  if (plan->draws > 0) {
    const auto [seed, offset] = TakeDraws(arguments.generator, device, plan->draws);
    node.ints.append({static_cast<int64_t>(seed), static_cast<int64_t>(offset)});
  }
  c10::SmallVector<at::Tensor, 3> results;
  bool computes = plan->has_effect;
  for (const CallPlan::Result& result : plan->results) {
    const bool has_elements = result.type->nbytes > 0;
    computes = computes || has_elements;
    node.results.push_back(c10::make_intrusive<Value>(result.type));
    results.push_back(NewTensor(device, {result.type, has_elements ? node.results.back() : ValuePtr()}, result.sizes,
                                result.strides));
  }
  if (computes) {
    node.signature = plan;
    const auto observe = op_observer.load(std::memory_order_relaxed);
    if (observe != nullptr && !node.results.empty() && Capture::Current() == nullptr) observe(node.results[0].get());
    const std::lock_guard lock(GraphLock());
    Append(device, std::move(node));
  }
  const size_t returned = results.size() - plan->written.size();
  for (size_t i = 0; i < plan->written.size(); ++i) {
    CopyOnDevice(*arguments.tensors[plan->written[i]], results[returned + i]);
  }
  PushReturns(*plan, results, count, stack);
  return plan;
}

}  // namespace torch_tpu
