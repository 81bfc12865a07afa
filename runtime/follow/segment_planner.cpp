#include "runtime/follow/segment_planner.h"

#include <algorithm>
#include <utility>

#include "compiler/codegen/target.h"
#include "runtime/follow/declared_sizes.h"
#include "runtime/support/fork_safety.h"

namespace kiln::follow {
namespace {

constexpr std::int64_t kMostKnownOps = 1 << 16;

std::int64_t cost_of(const KnownOp& last) { return std::clamp<std::int64_t>(last.depth / 16, 1, 8); }

ir::Recording recording_for(const Variant& variant, const Segment& segment) {
  const Operands& operands = segment.operands;
  ir::Recording recording = recording_up_to(*segment.last);
  ir::Trace& trace = recording.trace;
  for (const std::size_t position : variant.inputs) trace.inputs.push_back(operands.tensors[position].value);
  for (const std::size_t position : variant.parameters) trace.inputs.push_back(operands.numbers[position].value);
  for (const Variant::Weight& weight : variant.weights) {
    trace.captures.push_back(
        {operands.tensors[weight.position].value, static_cast<ir::TensorId>(trace.captures.size())});
  }
  for (const std::int32_t cell : variant.outputs) trace.outputs.push_back(segment.cells[cell].value);
  std::vector<Operands::Number> constants;
  for (const Variant::Constant& constant : variant.constants) {
    constants.push_back(operands.numbers[constant.position]);
    recording.storages[recording.values[constants.back().value].storage].anchor = -1;
  }
  fix_numbers(trace, constants);
  return recording;
}

}  // namespace

SegmentPlanner::SegmentPlanner(const Options& options, std::shared_ptr<runtime::PlanMemory> memory,
                               std::function<void(const runtime::OpCounts&)> count_plan)
    : options_(options), memory_(std::move(memory)), count_plan_(std::move(count_plan)) {}

std::shared_ptr<const OpTree> SegmentPlanner::tree() {
  for (;;) {
    auto tree = tree_.load();
    if (tree && tree->op_count() < kMostKnownOps) return tree;
    tree_.replace(tree, std::make_shared<const OpTree>());
  }
}

void SegmentPlanner::reset() {
  tree_.replace(tree_.load(), nullptr);
  debt_ = 0;
  const auto no_fork = support::delay_fork();
  const std::lock_guard lock(building_);
  ranged_.clear();
}

void SegmentPlanner::note_segments_of_call(std::int64_t count) {
  if (count > most_segments_) most_segments_ = count;
}

void SegmentPlanner::note_run(const Variant& variant, const KnownOp& last) {
  Variant::Usage& usage = *variant.usage;
  if (usage.runs < Variant::kRunsThatRepay && usage.runs.fetch_add(1) + 1 == Variant::kRunsThatRepay)
    debt_ -= cost_of(last);
  if (usage.last_run != clock_) usage.last_run = ++clock_;
}

void SegmentPlanner::keep(Ending& ending, const std::shared_ptr<const Variant>& variant) {
  variant->usage->last_run = ++clock_;
  std::erase_if(kept_, [](const Kept& one) { return one.variant.expired(); });
  kept_.push_back({&ending, variant});
  if (std::ssize(kept_) <= options_.max_plans * most_segments_) return;
  const auto oldest = std::ranges::min_element(kept_, {}, [](const Kept& one) {
    const auto kept = one.variant.lock();
    return kept ? kept->usage->last_run.load() : 0;
  });
  const auto dropped = oldest->variant.lock();
  oldest->ending->replace(dropped.get(), nullptr);
  std::erase_if(ranged_, [&](const RangedPlan& one) { return one.variant == dropped; });
  kept_.erase(oldest);
}

/// Plans that did not repay their cost make the next ones wait ever longer.
bool SegmentPlanner::is_due(std::int64_t sightings, const KnownOp& last, const Occasion& occasion,
                            const Segment::Cause& cause) const {
  constexpr std::int64_t kCreditAtFirstSight = 4;
  constexpr std::int64_t kCreditAtSecondSight = 24;
  constexpr std::int64_t kDebtPerDoubling = 8;
  if (!occasion.may_compile || (!options_.compile_on_call && !occasion.is_warm_up)) return false;
  const std::int64_t debt = options_.strict || occasion.is_recorded ? 0 : debt_ + cost_of(last);
  // Only at the end of a call is it known at first sight which results are wanted.
  if (cause.ends_call && debt <= kCreditAtFirstSight) return true;
  return sightings >= 2 << std::clamp<std::int64_t>((debt - kCreditAtSecondSight) / kDebtPerDoubling, 0, 16);
}

std::shared_ptr<const Variant> SegmentPlanner::variant_for(const Segment& segment,
                                                           const std::shared_ptr<const OpTree>& tree,
                                                           const Occasion& occasion, const Segment::Cause& cause) {
  Ending& ending = tree->ending_at(*segment.last);
  const bool may_build = is_due(++ending.sightings, *segment.last, occasion, cause);
  if (!may_build && occasion.declared == nullptr && ending.knowledge()->variants.empty()) return nullptr;

  const auto no_fork = support::delay_fork();
  const std::lock_guard lock(building_);
  if (auto built_meanwhile = ending.knowledge()->variant_for(segment.operands)) return built_meanwhile;
  if (std::exchange(planned_tree_, tree).lock() != tree) {
    ranged_.clear();
    kept_.clear();
  }
  Ending::Proposal proposal = ending.propose(segment.operands);
  const auto variant = std::make_shared<Variant>(std::move(proposal.variant));
  if (proposal.needs_plan) {
    if (!may_build && occasion.declared == nullptr) return nullptr;
    const ir::Recording recording = recording_for(*variant, segment);
    variant->symbols.assign(occasion.symbols.begin(), occasion.symbols.end());
    variant->plan = ranged_plan_for(*variant, segment, recording);
    if (!variant->plan && !may_build) return nullptr;
    if (variant->plan) {
      variant->usage->runs = Variant::kRunsThatRepay;
    } else if (occasion.declared == nullptr) {
      build(*variant, recording, nullptr);
    } else {
      ir::Trace symbolic = with_declared_sizes(recording, *occasion.declared, occasion.symbols);
      build(*variant, recording, &symbolic);
      if (variant->plan) ranged_.push_back({std::move(symbolic), recording.values, variant});
    }
  }
  if (variant->failure && variant->failure->may_pass) return variant;
  ending.replace(proposal.replaced.get(), variant);
  proposal.replaced.reset();
  if (variant->usage->runs == 0) {
    debt_ += cost_of(*segment.last);
    keep(ending, variant);
  }
  return variant;
}

std::shared_ptr<const runtime::Plan> SegmentPlanner::ranged_plan_for(const Variant& variant, const Segment& segment,
                                                                     const ir::Recording& recording) const {
  if (variant.symbols.empty()) return nullptr;
  std::vector<at::Tensor> inputs;
  inputs.reserve(variant.inputs.size() + variant.parameters.size());
  for (const std::size_t position : variant.inputs) inputs.push_back(segment.operands.borrowed(position));
  for (const std::size_t position : variant.parameters) inputs.push_back(segment.operands.number_as_tensor(position));
  const auto is_same_weight = [](const Variant::Weight& earlier, const Variant::Weight& now) {
    return earlier.storage.expired() || earlier.storage._unsafe_get_target() == now.storage._unsafe_get_target();
  };
  for (const RangedPlan& ranged : ranged_) {
    if (ranged.symbolic.symbols.size() == variant.symbols.size() &&
        std::ranges::equal(ranged.variant->weights, variant.weights, is_same_weight) &&
        is_instance_of(recording, ranged.symbolic, ranged.values, variant.symbols) &&
        ranged.variant->plan->serves(inputs, variant.symbols)) {
      return ranged.variant->plan;
    }
  }
  return nullptr;
}

void SegmentPlanner::build(Variant& variant, const ir::Recording& recording, const ir::Trace* symbolic) {
  runtime::PlanSettings settings{options_.frozen_weights, memory_, options_.winograd};
  settings.threads = options_.threads;
  settings.symbolic = symbolic;
  settings.symbols = variant.symbols;
  // A bad KILN_CPU is the user's to mend, so its error goes to the caller.
  codegen::host_target();
  try {
    variant.plan = std::make_shared<const runtime::Plan>(recording, settings);
    count_plan_(variant.plan->op_counts());
  } catch (const std::exception& error) {
    variant.failure.emplace(error);
  }
}

}  // namespace kiln::follow
