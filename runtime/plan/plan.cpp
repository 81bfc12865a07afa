#include "runtime/plan/plan.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "compiler/ir/internal_error.h"
#include "runtime/plan/bound_plan.h"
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
  const int most = settings.options.threads;
  return most > 0 ? std::min(most, at::get_num_threads()) : at::get_num_threads();
}

compiler::Compilation compile_for_this_process(const ir::Recording& recording, const PlanSettings& settings) {
  using Phase = PhaseTimes::Phase;
  std::optional<PhaseTimes::Span> phase;
  const auto time_stage = [&](compiler::Stage stage) {
    phase.emplace(*settings.memory->times, stage == compiler::Stage::Optimise ? Phase::Optimise : Phase::Generate);
  };
  compiler::Settings wanted{{codegen::host_target(), settings.options.winograd, !settings.symbols.empty()},
                            static_cast<ir::DType>(c10::get_default_dtype_as_scalartype()),
                            compiling_threads(settings),
                            settings.without_pass,
                            time_stage,
                            settings.encodings};
  wanted.tuning.target.threads = at::get_num_threads();
  return settings.symbols.empty() ? compile(recording, wanted)
                                  : compile_for_ranges(recording, *settings.symbolic, settings.symbols, wanted);
}

/// What a plan with encoded weights was built from, so that it can be built with other encodings.
class Recipe {
 public:
  Recipe(ir::Recording recording, PlanSettings settings)
      : recording_(std::move(recording)), settings_(std::move(settings)) {
    if (settings_.symbolic != nullptr) settings_.symbolic = &(symbolic_ = *settings_.symbolic);
  }

  [[nodiscard]] bool is_lossy() const { return settings_.options.precision != Precision::Full; }

  /// `keeps` is asked for each capture's position.
  [[nodiscard]] std::shared_ptr<const Plan> build(c10::function_ref<bool(std::size_t)> keeps) const {
    PlanSettings settings = settings_;
    for (std::size_t i = 0; i < settings.encodings.size(); ++i) {
      if (!keeps(i)) settings.encodings[i] = ir::Encoding::None;
    }
    const auto no_fork = support::delay_fork();
    return std::make_shared<const Plan>(recording_, settings, /*keeps_recipe=*/false);
  }

  /// Null until `outgrow` has been called.
  [[nodiscard]] const Plan* unencoded() const { return is_outgrown_ ? unencoded_.get() : nullptr; }

  void outgrow() {
    const auto no_fork = support::delay_fork();
    const std::lock_guard lock(building_);
    if (!unencoded_) unencoded_ = build([](std::size_t) { return false; });
    is_outgrown_ = true;
  }

 private:
  ir::Recording recording_;
  ir::Trace symbolic_;
  PlanSettings settings_;
  std::mutex building_;
  std::shared_ptr<const Plan> unencoded_;
  std::atomic<bool> is_outgrown_ = false;
};

}  // namespace

PlanSettings settings_for(std::span<const at::Tensor> captures, const Options& options,
                          std::shared_ptr<PlanMemory> memory) {
  std::vector<ir::Encoding> encodings = choose_encodings(captures, options, memory->spared);
  return {options, std::move(memory), std::move(encodings)};
}

struct Plan::Parts {
  std::shared_ptr<PlanMemory> memory;
  Folds folds;
  OpCounts op_counts;
  bool is_random = false;
  /// One of the two is set.
  std::optional<Instance> only;
  std::optional<Instances> by_size;
  std::shared_ptr<Recipe> recipe;
};

Plan::Plan(const ir::Recording& recording, const PlanSettings& settings, bool keeps_recipe) {
  compiler::Compilation compiled = compile_for_this_process(recording, settings);
  auto parts = std::make_unique<Parts>(Parts{settings.memory,
                                             {settings.memory, settings.options.frozen_weights},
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
  const auto is_encoded = [](ir::Encoding one) { return one != ir::Encoding::None; };
  if (keeps_recipe && std::ranges::any_of(settings.encodings, is_encoded))
    parts->recipe = std::make_shared<Recipe>(recording, settings);
  parts_ = std::move(parts);
}

Plan::~Plan() = default;

bool Plan::serves(std::span<const at::Tensor> inputs, std::span<const std::int64_t> symbols) const {
  if (!parts_->by_size) return true;
  const auto instance = parts_->by_size->at(symbols);
  return instance && std::ranges::equal(inputs, std::span(instance->inputs).first(inputs.size()), lies_as);
}

const Plan* Plan::stand_in(std::span<const at::Tensor> captures) const {
  const Recipe& recipe = *parts_->recipe;
  PrecisionTrial* trial = PrecisionTrial::current();
  if (trial == nullptr || !recipe.is_lossy()) return recipe.unencoded();
  std::shared_ptr<const Plan>& plan = trial->plans[parts_->recipe];
  if (!plan) plan = recipe.build([&](std::size_t position) { return trial->narrows(captures[position]); });
  return plan.get();
}

PlanResult Plan::run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures, int threads,
                     std::span<const std::int64_t> symbols, c10::function_ref<void()> between_steps, Tape* tape) const {
  if (const Plan* other = parts_->recipe ? stand_in(captures) : nullptr)
    return other->run(inputs, captures, threads, symbols, between_steps);
  const auto sized = parts_->by_size ? parts_->by_size->at(symbols) : nullptr;
  const Instance* instance = parts_->only ? &*parts_->only : sized.get();
  if (instance == nullptr) throw ir::InternalError("a plan is run at sizes that it does not serve");
  const CallArguments call{inputs, captures, threads, between_steps, tape, tape != nullptr && tape->is_filled};
  PlanResult result;
  const auto folded = parts_->folds.current({inputs, captures, threads, between_steps}, result);
  if (result.status == PlanResult::Status::Outgrown) {
    parts_->recipe->outgrow();
    return run(inputs, captures, threads, symbols, between_steps);
  }
  if (!folded) return result;

  // An empty `optional` would have a log's kilobytes cleared on every call.
  const auto draws = parts_->is_random ? std::make_unique<record::DrawLog>() : nullptr;
  auto rewind = c10::make_scope_exit([&] {
    if (draws) draws->rewind();
  });
  if (tape != nullptr && !tape->is_filled)
    tape->memory.emplace(parts_->memory->tapes, instance->executable.tape_bytes());
  instance->executable.run(call, folded->data, parts_->memory->arenas, result, [&](const Outputs& outputs) {
    result.outputs = instance->delivery.deliver(call, outputs);
    rewind.release();
  });
  return result;
}

std::unique_ptr<BoundPlan> Plan::bind(const std::shared_ptr<const Plan>& plan, std::span<const at::Tensor> inputs,
                                      std::span<const at::Tensor> captures, int threads,
                                      std::span<const std::int64_t> symbols, std::vector<at::Tensor> written) {
  const Plan* other = plan->parts_->recipe ? plan->parts_->recipe->unencoded() : nullptr;
  const Parts& parts = *(other != nullptr ? other : plan.get())->parts_;
  auto instance = parts.only ? std::shared_ptr<const Instance>(plan, &*parts.only) : parts.by_size->at(symbols);
  if (!instance || instance->executable.has_aten_steps()) return nullptr;
  const CallArguments call{inputs, captures, threads};
  PlanResult result;
  auto folded = parts.folds.current(call, result);
  if (!folded) return nullptr;
  return std::make_unique<BoundPlan>(plan, std::move(instance), std::move(folded), call, std::move(written));
}

const OpCounts& Plan::op_counts() const { return parts_->op_counts; }

}  // namespace kiln::runtime
