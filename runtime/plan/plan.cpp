#include "runtime/plan/plan.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "compiler/ir/internal_error.h"
#include "runtime/plan/folds.h"
#include "runtime/plan/instances.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/draw_log.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

OpCounts count_ops(const ir::Trace& trace, const std::vector<bool>& generated) {
  OpCounts counts;
  for (std::size_t i = 0; i < trace.nodes.size(); ++i) {
    const std::string& op = trace.nodes[i].op;
    ++(generated[i] ? counts.generated : counts.aten)[op.substr(0, op.find('.'))];
  }
  return counts;
}

int compiling_threads(const PlanSettings& settings) {
  if (support::came_from_any_fork()) return 1;
  return settings.threads > 0 ? std::min(settings.threads, at::get_num_threads()) : at::get_num_threads();
}

compiler::Compilation compile_for_this_process(const ir::Recording& recording, const PlanSettings& settings) {
  using Phase = PhaseTimes::Phase;
  std::optional<PhaseTimes::Span> phase;
  const auto time_stage = [&](compiler::Stage stage) {
    phase.emplace(*settings.memory->times, stage == compiler::Stage::Optimise ? Phase::Optimise : Phase::Generate);
  };
  compiler::Settings wanted{{codegen::host_target(), settings.winograd, !settings.symbols.empty()},
                            static_cast<ir::DType>(c10::get_default_dtype_as_scalartype()),
                            compiling_threads(settings),
                            settings.without_pass,
                            time_stage};
  wanted.tuning.target.threads = at::get_num_threads();
  return settings.symbols.empty() ? compile(recording, wanted)
                                  : compile_for_ranges(recording, *settings.symbolic, settings.symbols, wanted);
}

}  // namespace

struct Plan::Parts {
  std::shared_ptr<PlanMemory> memory;
  Folds folds;
  OpCounts op_counts;
  bool is_random = false;
  /// One of the two is set.
  std::optional<Instance> only;
  std::optional<Instances> by_size;
};

Plan::Plan(const ir::Recording& recording, const PlanSettings& settings) {
  compiler::Compilation compiled = compile_for_this_process(recording, settings);
  auto parts = std::make_unique<Parts>(Parts{settings.memory,
                                             {settings.memory, settings.frozen_weights},
                                             count_ops(recording.trace, compiled.generated),
                                             std::ranges::any_of(recording.nodes, &ir::ObservedNode::random)});
  const std::vector<Anchor> anchors = find_anchors(recording);
  for (auto& [graph, code] : std::exchange(compiled.folds, {})) {
    auto blueprint = std::make_shared<const Blueprint>(code.program, std::move(code.kernels), recording.trace);
    Executable fold(std::move(code.program), std::move(blueprint), SizedRecording(recording), anchors,
                    /*resident=*/true);
    parts->folds.add(graph, std::move(fold), anchors);
  }
  if (compiled.symbols) {
    parts->by_size.emplace(std::move(compiled), anchors);
  } else {
    const InstancePattern pattern(compiled, recording, anchors);
    parts->only.emplace(pattern, std::move(compiled.main.program), SizedRecording(recording));
  }
  parts_ = std::move(parts);
}

Plan::~Plan() = default;

bool Plan::serves(std::span<const at::Tensor> inputs, std::span<const std::int64_t> symbols) const {
  if (!parts_->by_size) return true;
  const auto instance = parts_->by_size->at(symbols);
  return instance && std::ranges::equal(inputs, instance->inputs, lies_as);
}

PlanResult Plan::run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures, int threads,
                     std::span<const std::int64_t> symbols, c10::function_ref<void()> between_steps) const {
  const auto sized = parts_->by_size ? parts_->by_size->at(symbols) : nullptr;
  const Instance* instance = parts_->only ? &*parts_->only : sized.get();
  if (instance == nullptr) throw ir::InternalError("a plan is run at sizes that it does not serve");
  const CallArguments call{inputs, captures, threads, between_steps};
  PlanResult result;
  const auto folded = parts_->folds.current(call, result);
  if (!folded) return result;

  // An empty `optional` would have a log's kilobytes cleared on every call.
  const auto draws = parts_->is_random ? std::make_unique<record::DrawLog>() : nullptr;
  auto rewind = c10::make_scope_exit([&] {
    if (draws) draws->rewind();
  });
  instance->executable.run(call, folded->data, parts_->memory->arenas, result, [&](const Outputs& outputs) {
    result.outputs = instance->delivery.deliver(call, outputs);
    rewind.release();
  });
  return result;
}

const OpCounts& Plan::op_counts() const { return parts_->op_counts; }

}  // namespace kiln::runtime
