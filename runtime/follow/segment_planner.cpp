#include "runtime/follow/segment_planner.h"

#include <algorithm>
#include <utility>

#include "compiler/codegen/target.h"
#include "runtime/support/fork_safety.h"

namespace kiln::follow {
namespace {

constexpr std::int64_t kMostKnownOps = 1 << 16;
/// It takes so many calls to find out which results are wanted and what changes. Their plans are built at any cost.
constexpr int kFirstCalls = 4;
/// The next call may show that a plan must take other inputs, and a long one is costly to build twice.
constexpr std::int64_t kLongestAtFirstSight = 80;

ir::Recording recording_for(const Variant& variant, const Segment& segment) {
  const Operands& operands = segment.operands;
  ir::Recording recording = recording_up_to(*segment.last, operands.extents);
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
                               runtime::Account& account, runtime::JointPlanner& joint_planner,
                               std::function<void(const runtime::OpCounts&)> count_plan)
    : options_(options),
      memory_(std::move(memory)),
      account_(&account),
      joint_planner_(&joint_planner),
      count_plan_(std::move(count_plan)) {}

std::shared_ptr<const OpTree> SegmentPlanner::tree() {
  for (;;) {
    auto tree = tree_.load();
    if (tree && tree->op_count() < kMostKnownOps) return tree;
    tree_.replace(tree, std::make_shared<const OpTree>());
  }
}

void SegmentPlanner::reset() {
  tree_.replace(tree_.load(), nullptr);
  calls_ = 0;
}

void SegmentPlanner::note_segments_of_call(std::int64_t count) {
  if (count > most_segments_) most_segments_ = count;
  if (calls_ < kFirstCalls) ++calls_;
}

void SegmentPlanner::note_run(const Variant& variant) {
  Variant::Usage& usage = *variant.usage;
  if (usage.runs < Variant::kRunsThatSettle) ++usage.runs;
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
  oldest->ending->replace(oldest->variant.lock().get(), nullptr);
  kept_.erase(oldest);
}

bool SegmentPlanner::is_due(const Ending& ending, const Ending::Sighting& sighting, const Segment& segment,
                            const Occasion& occasion, const Segment::Cause& cause) const {
  using enum runtime::Account::Stake;
  if (!occasion.may_compile || (!options_.compile_on_call && !occasion.is_warm_up)) return false;
  const std::int64_t ops = segment.last->depth;
  if (sighting.count == 1) {
    // Only at the end of a call is it known at first sight which results are wanted.
    if (!cause.ends_call || occasion.sizes_vary) return false;
    if (runtime::always_compiles(options_) || !occasion.defers) return true;
    return (occasion.is_recorded || ops <= kLongestAtFirstSight) && account_->allows(Guess, ops);
  }
  if (runtime::always_compiles(options_) || occasion.is_warm_up || calls_ < kFirstCalls) return true;
  // A plan for all sizes that turned out to serve only some is no better a stake than one for these alone.
  const bool has_failed_them = std::ranges::any_of(ending.knowledge()->variants, [&](const auto& variant) {
    return variant->formulas && variant->formulas->explain(segment.operands.extents.integers) &&
           !variant->serves_sizes_of(segment.operands);
  });
  // One call that the formulas miss is often just the last batch of a job.
  const bool is_lone_miss = sighting.recent_count == 1 &&
                            std::ranges::any_of(ending.knowledge()->variants,
                                                [](const auto& variant) { return variant->formulas != nullptr; });
  if (sighting.has_other_sizes && !has_failed_them && !is_lone_miss) return account_->allows(AllSizes, ops);
  return account_->allows(sighting.repeats_sizes ? Recurring : Guess, ops);
}

std::shared_ptr<const Variant> SegmentPlanner::variant_for(const Segment& segment,
                                                           const std::shared_ptr<const OpTree>& tree,
                                                           const Occasion& occasion, const Segment::Cause& cause) {
  Ending& ending = tree->ending_at(*segment.last);
  const bool may_build = is_due(ending, ending.note_sighting(segment.operands), segment, occasion, cause);
  const auto has_the_sizes = [&](const auto& variant) { return variant->serves_sizes_of(segment.operands); };
  if (!may_build && std::ranges::none_of(ending.knowledge()->variants, has_the_sizes)) return nullptr;

  const auto no_fork = support::delay_fork();
  const std::lock_guard lock(building_);
  if (auto built_meanwhile = ending.knowledge()->variant_for(segment.operands)) return built_meanwhile;
  if (std::exchange(planned_tree_, tree).lock() != tree) kept_.clear();
  Ending::Proposal proposal = ending.propose(segment.operands, *segment.last);
  if (proposal.needs_plan && !may_build) return nullptr;
  const auto variant = std::make_shared<Variant>(std::move(proposal.variant));
  if (proposal.needs_plan) build(*variant, segment);
  if (variant->failure && variant->failure->may_pass) return variant;
  ending.replace(proposal.replaced.get(), variant);
  proposal.replaced.reset();
  keep(ending, variant);
  return variant;
}

void SegmentPlanner::build(Variant& variant, const Segment& segment) {
  const runtime::Account::Expense expense(*account_, &variant.usage->loan, segment.last->depth);
  const ir::Recording recording = recording_for(variant, segment);
  std::vector<at::Tensor> weights;
  weights.reserve(variant.weights.size());
  for (const Variant::Weight& weight : variant.weights)
    weights.push_back(segment.operands.tensors[weight.position].tensor);
  runtime::PlanSettings settings = settings_for(weights, options_, memory_);
  ir::Trace symbolic;
  if (variant.formulas) {
    symbolic = variant.formulas->trace();
    symbolic.inputs = recording.trace.inputs;
    settings.symbolic = &symbolic;
    settings.symbols = variant.symbols_in(segment.operands);
  }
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
