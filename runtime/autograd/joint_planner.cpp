#include "runtime/autograd/joint_planner.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>

#include "compiler/codegen/target.h"
#include "compiler/decompose/geometry.h"
#include "runtime/plan/build_failure.h"
#include "runtime/plan/folds.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/thread_limit.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

/// The first plans are built whatever that costs.
constexpr std::int64_t kPromisedJointPlans = 4;
constexpr std::size_t kJointRunsToFit = 3;
constexpr std::size_t kMostKept = 16;

std::shared_ptr<JointPlan> plan_like(const Joint& joint, const std::vector<bool>& seeded, ir::Shape symbols) {
  auto plan = std::make_shared<JointPlan>(JointPlan{.seeded = seeded,
                                                    .symbols = std::move(symbols),
                                                    .captures = joint.captures,
                                                    .differentiated = joint.differentiated,
                                                    .is_reached = joint.is_reached});
  const std::set<ir::StorageId> held = decompose::held_storages(joint.recording);
  for (const ir::ValueId input : joint.recording.trace.inputs)
    plan->is_held.push_back(held.contains(plan->inputs.emplace_back(joint.recording.values[input]).storage));
  return plan;
}

/// Each symbol is a size of some source. Nothing where one is not.
std::optional<ir::Shape> symbols_among(const ir::Trace& symbolic, std::span<const at::Tensor> sources) {
  ir::Shape symbols(symbolic.symbols.size(), -1);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const std::vector<ir::Expression>& sizes = symbolic.sizes[symbolic.inputs[i]];
    if (std::ssize(sizes) != sources[i].dim()) return std::nullopt;
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d].kind == ir::Expression::Kind::Symbol) symbols[sizes[d].value] = sources[i].sizes()[d];
    }
  }
  return std::ranges::count(symbols, -1) == 0 ? std::optional(symbols) : std::nullopt;
}

}  // namespace

JointPlanner::JointPlanner(const Options& options, std::shared_ptr<PlanMemory> memory, Account& account,
                           Counters counters)
    : options_(options), memory_(std::move(memory)), account_(&account), counters_(std::move(counters)) {}

std::shared_ptr<BackwardHabits> JointPlanner::habits_of(const Derivation& derivation, bool may_never_go_backward) {
  auto habits = std::make_shared<BackwardHabits>(derivation, may_never_go_backward, counters_.backward);
  std::vector<std::shared_ptr<Family>> forgotten;
  std::shared_ptr<BackwardHabits> known;
  const auto lock = support::brief_lock(this);
  std::erase_if(families_,
                [&](auto& entry) { return entry.second->habits.expired() && forgotten.emplace_back(entry.second); });
  const auto [family, is_new] = families_.try_emplace(derivation.digest, std::make_shared<Family>());
  known = family->second->habits.lock();
  if (known && known->output_count() == derivation.outputs.size()) return known;
  family->second->habits = habits;
  return habits;
}

std::shared_ptr<const JointPlan> JointPlanner::ready_plan(const Differentiable& subject) {
  auto plan = subject.joint.load();
  return plan && plan->seeded == *subject.habits->seeded() ? plan : nullptr;
}

JointPlanner::Leave JointPlanner::usual_leave() const {
  return !options_.compile_on_call ? Leave::None : options_.strict ? Leave::AtAnyCost : Leave::IfItPays;
}

void JointPlanner::reset() {
  decltype(families_) forgotten;
  const auto lock = support::brief_lock(this);
  families_.swap(forgotten);
}

JointPlanner::Found JointPlanner::plan_for(Differentiable& subject, std::span<const at::Tensor> sources, Leave leave) {
  const auto no_fork = support::delay_fork();
  const std::lock_guard building(building_);
  if (auto built_meanwhile = ready_plan(subject)) return {built_meanwhile};
  const auto family = [&] {
    const auto lock = support::brief_lock(this);
    auto& known = families_[subject.derivation->digest];
    return known ? known : known = std::make_shared<Family>(subject.habits);
  }();
  if (!family->refusal.empty() || leave == Leave::None) return {nullptr, family->refusal};

  const ThreadLimit limit(options_.threads);
  const std::vector<bool> seeded = *subject.habits->seeded();
  Found found{confirmed(*family, subject, sources, seeded)};
  if (!found.plan) {
    const bool is_new_size = subject.unplanned_calls++ == 0 && !subject.joint.load() &&
                             (leave == Leave::ForAllSizes || !family->lineages.empty());
    const bool must_pay = leave != Leave::AtAnyCost && plans_built_ >= kPromisedJointPlans;
    if (must_pay && !account_->allows(is_new_size ? Account::Stake::AllSizes : Account::Stake::Recurring)) return {};
    found = record_and_build(*family, subject, sources, seeded, is_new_size && leave != Leave::AtAnyCost);
  }
  if (found.plan) subject.joint.replace(subject.joint.load(), found.plan);
  return found;
}

std::shared_ptr<const JointPlan> JointPlanner::confirmed(const Family& family, const Differentiable& subject,
                                                         std::span<const at::Tensor> sources,
                                                         const std::vector<bool>& seeded) {
  for (const Lineage& lineage : family.lineages) {
    for (const auto& [formulas, example, known] : lineage.fitted) {
      const auto symbols = lineage.seeded == seeded ? symbols_among(formulas.trace(), sources) : std::nullopt;
      if (!symbols || !known->plan->serves(sources, *symbols)) continue;
      const Forecast forecast{&example, &formulas.trace(), *symbols};
      Joint joint;
      try {
        joint = record_joint(subject.trace, *subject.derivation, sources, seeded, &forecast);
      } catch (const c10::Error&) {
        continue;
      }
      const auto has_dtype = [](const ir::ObservedValue& a, const ir::ObservedValue& b) { return a.dtype == b.dtype; };
      if (!joint.refusal.empty() || !is_instance_of(joint.recording, formulas.trace(), *symbols) ||
          !std::ranges::equal(joint.recording.values, example.values, has_dtype) ||
          arrangement_of(joint.recording) != arrangement_of(example) || joint.differentiated != known->differentiated)
        continue;
      const auto plan = plan_like(joint, seeded, *symbols);
      plan->plan = known->plan;
      plan->loan = known->loan;
      return plan;
    }
  }
  return nullptr;
}

JointPlanner::Found JointPlanner::record_and_build(Family& family, const Differentiable& subject,
                                                   std::span<const at::Tensor> sources, const std::vector<bool>& seeded,
                                                   bool only_if_fitted) {
  const auto loan = std::make_shared<Account::Loan>();
  const Account::Expense expense(*account_, loan.get(), std::ssize(subject.trace.nodes));
  Joint joint;
  try {
    const PhaseTimes::Span span(*memory_->times, PhaseTimes::Phase::Trace);
    joint = record_joint(subject.trace, *subject.derivation, sources, seeded);
  } catch (const c10::Error& error) {
    // It may be these values that eager rejects, and the source is about to say so.
    if (subject.unplanned_calls < kPromisedJointPlans) return {};
    joint.refusal = std::string("its backward pass fails: ") + error.what_without_backtrace();
  }
  if (!joint.refusal.empty()) return {nullptr, family.refusal = joint.refusal};

  ir::Trace open = open_trace_of(joint.recording);
  auto lineage = std::ranges::find_if(family.lineages,
                                      [&](const Lineage& one) { return one.seeded == seeded && one.open == open; });
  if (lineage == family.lineages.end()) {
    if (family.lineages.size() == kMostKept) family.lineages.pop_back();
    lineage = family.lineages.insert(family.lineages.begin(), {seeded, std::move(open)});
  }
  const ir::Shape run = integers_of(joint.recording);
  std::erase(lineage->runs, run);
  lineage->runs.insert(lineage->runs.begin(), run);
  lineage->runs.resize(std::min(lineage->runs.size(), kMostKept));
  const auto formulas = lineage->runs.size() >= kJointRunsToFit && joint.captures.empty()
                            ? Formulas::fit(lineage->open, lineage->runs, Formulas::Symbols::InputSizes)
                            : std::nullopt;
  if (!formulas && only_if_fitted) return {};

  const auto plan = plan_like(joint, seeded, formulas ? formulas->symbols_in(run) : ir::Shape());
  plan->loan = loan;
  // A bad KILN_CPU is the user's to mend, so its error goes to the caller.
  codegen::host_target();
  try {
    const PlanSettings settings{.options = options_,
                                .memory = memory_,
                                .symbolic = formulas ? &formulas->trace() : nullptr,
                                .symbols = plan->symbols};
    plan->plan = std::make_shared<const Plan>(joint.recording, settings);
  } catch (const std::exception& error) {
    const BuildFailure failure(error);
    if (!failure.may_pass) family.refusal = failure.reason;
    return {nullptr, failure.reason};
  }
  ++plans_built_;
  counters_.plan(plan->plan->op_counts());
  if (formulas) {
    if (lineage->fitted.size() == kMostKept) lineage->fitted.pop_back();
    lineage->fitted.insert(lineage->fitted.begin(), {*formulas, std::move(joint.recording), plan});
  }
  return {plan};
}

}  // namespace kiln::runtime
