#include "runtime/plan/plan.h"

#include "runtime/interpreter.h"

namespace kiln::runtime {

class FoldCache {};

std::shared_ptr<FoldCache> make_fold_cache() { return std::make_shared<FoldCache>(); }

/// Runs every op through ATen.
class Plan::Impl {
 public:
  ir::Trace trace;
  OpCounts counts;
};

Plan::Plan(const ir::Recording& recording, const PlanSettings& /*settings*/)
    : impl_(std::make_unique<Impl>(recording.trace)) {
  for (const ir::TraceNode& node : recording.trace.nodes) ++impl_->counts.aten[node.op.substr(0, node.op.find('.'))];
}

Plan::~Plan() = default;

PlanResult Plan::run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures, int /*threads*/) const {
  auto outputs = interpret(impl_->trace, inputs, captures);
  if (!outputs) return {.status = PlanResult::Status::Missed};
  return {.outputs = std::move(*outputs)};
}

const OpCounts& Plan::op_counts() const { return impl_->counts; }

}  // namespace kiln::runtime
