#include "runtime/engine/planner.h"

#include "runtime/plan/bound_plan.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>

#include "compiler/codegen/target.h"
#include "runtime/autograd/history.h"
#include "runtime/plan/build_failure.h"
#include "runtime/record/autocast.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

const Entry* twin_stored_since(const Entry& entry, const Call& call, const Store::Version& seen,
                               const Store::Version& now) {
  const auto twin = std::ranges::find_if(now.entries, [&](const EntryPtr& other) {
    // New weights give every entry a copy, which keeps its `usage`.
    const bool is_new = std::ranges::find(seen.entries, other->usage, &Entry::usage) == seen.entries.end();
    return (is_new ? !entry.is_fitted() : other->usage == entry.usage && other->plan()) && other->is_twin_of(entry) &&
           (other->plan() || !entry.planned()) && other->plan_serves(call.inputs());
  });
  return twin == now.entries.end() ? nullptr : twin->get();
}

/// Tells autograd of the plan's writes, so that a graph which saved an overwritten tensor fails as it does in eager.
void bump_versions(const Entry& entry, std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures) {
  for (std::size_t i = 0; i < entry.guards.access.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : captures[i - inputs.size()];
    if (entry.guards.access[i] == record::Access::Write && !tensor.is_inference())
      tensor.unsafeGetTensorImpl()->bump_version();
  }
}

c10::SmallVector<std::int64_t, 4> symbols_of(const BoundTrace& trace, const Call& call) {
  return trace.has_symbols() ? RangeFit(trace.guarded->trace, call.inputs()).symbols
                             : c10::SmallVector<std::int64_t, 4>();
}

std::vector<at::Tensor> sources_of(const BoundTrace& trace, const Call& call) {
  std::vector<at::Tensor> sources;
  sources.reserve(call.inputs().size() + trace.captures.size());
  sources.assign(call.inputs().begin(), call.inputs().end());
  sources.insert(sources.end(), trace.captures.begin(), trace.captures.end());
  return sources;
}

std::shared_ptr<Differentiable> subject_of(const BoundTrace& trace, Gradients& gradients, const Call& call) {
  // A range takes inputs in several layouts.
  auto key = symbols_of(trace, call);
  const std::size_t symbol_count = key.size();
  for (const at::Tensor& input : call.inputs()) key.append(input.strides().begin(), input.strides().end());
  return gradients.by_size.at(key, [&] {
    auto subject = std::make_shared<Differentiable>();
    subject->trace = with_sources_as_inputs(trace.guarded->trace, std::span(key).first(symbol_count));
    subject->derivation = gradients.derivation;
    subject->habits = gradients.habits;
    return subject;
  });
}

c10::intrusive_ptr<Backward> history_for(std::shared_ptr<Differentiable> subject,
                                         const std::vector<at::Tensor>& sources, std::shared_ptr<const JointPlan> joint,
                                         int threads) {
  return c10::make_intrusive<Backward>(std::move(subject), sources, torch::autograd::collect_next_edges(sources),
                                       std::move(joint), threads);
}

}  // namespace

bool Planner::build(Entry& entry, std::span<const at::Tensor> inputs) {
  Planned& planned = *entry.planned();
  PlanSettings settings = planned.step ? PlanSettings{options_, commons_->memory}
                                       : settings_for(entry.trace.captures, options_, commons_->memory);
  if (entry.trace.has_symbols()) {
    settings.symbolic = &entry.trace.guarded->trace;
    settings.symbols = planned.symbols;
  }

  // A bad KILN_CPU is the user's to mend, so its error goes to the caller and does not refuse the trace for good.
  codegen::host_target();
  try {
    const c10::AutoGradMode no_grad(false);
    const Account::Expense expense(*account_, &entry.usage->loan, std::ssize(planned.recording->nodes));
    planned.plan = commons_->shelf->find(entry, inputs, *commons_->ledger);
    if (!planned.plan) {
      planned.plan = std::make_shared<const Plan>(*planned.recording, settings);
      commons_->ledger->count_plan(planned.plan->op_counts());
      commons_->shelf->add(entry, commons_->ledger);
    }
    if (!entry.is_pinned || entry.trace.has_symbols()) planned.recording.reset();
    return true;
  } catch (const std::exception& error) {
    const BuildFailure failure(error);
    entry.service = Fallback{.reason = failure.reason};
    return !failure.may_pass;
  }
}

EntryPtr Planner::complete(Entry entry, Call& call, const Store::Version& seen, const Entry* replaced) {
  const auto completed = std::make_shared<Entry>(std::move(entry));
  // These may come to hold the last reference to a host's guard, so they end outside `unlocked`.
  Store::VersionPtr latest;
  Store::VersionPtr outdated;
  call.unlocked([&] {
    const auto no_fork = support::delay_fork();
    const std::lock_guard lock(commons_->shelf->building);
    latest = store_->current();
    if (const Entry* twin = twin_stored_since(*completed, call, seen, *latest)) {
      if (completed->planned()) completed->planned()->plan = twin->planned()->plan;
    } else if (!completed->planned() || build(*completed, call.inputs())) {
      outdated = store_->add(completed, seen.weights.get(), replaced);
    }
  });
  return completed;
}

JointPlanner::Found Planner::joint_plan(const Entry& entry, Call& call, JointPlanner::Leave leave) const {
  const auto subject = subject_of(entry.trace, *entry.planned()->gradients, call);
  JointPlanner::Found found{JointPlanner::ready_plan(*subject)};
  if (found.plan) return found;
  const std::vector<at::Tensor> sources = sources_of(entry.trace, call);
  call.unlocked([&] { found = joint_planner_->plan_for(*subject, sources, leave); });
  return found;
}

void Planner::restore_history(const BoundTrace& trace, Gradients& gradients, const Call& call,
                              std::vector<at::Tensor>& outputs) const {
  if (!gradients.habits)
    gradients.habits = joint_planner_->habits_of(*gradients.derivation, /*may_never_go_backward=*/true);
  history_for(subject_of(trace, gradients, call), sources_of(trace, call), nullptr, options_.threads)->adopt(outputs);
}

std::unique_ptr<BoundPlan> Planner::bind(const Entry& entry, const Call& call) const {
  std::vector<at::Tensor> written;
  const std::vector<at::Tensor> sources = sources_of(entry.trace, call);
  for (std::size_t i = 0; i < entry.guards.access.size(); ++i) {
    if (entry.guards.access[i] != record::Access::Read) written.push_back(sources[i]);
  }
  return Plan::bind(entry.planned()->plan, call.inputs(), entry.trace.captures, options_.threads,
                    symbols_of(entry.trace, call), std::move(written));
}

PlanResult Planner::run(const Entry& entry, Call& call, std::shared_ptr<const JointPlan> joint) const {
  const Planned& planned = *entry.planned();
  const int threads = support::in_forked_child() ? 1 : options_.threads;
  const std::vector<at::Tensor> with_gradients =
      planned.step ? planned.step->with_gradients(entry.trace.captures) : std::vector<at::Tensor>();
  const std::span<const at::Tensor> captures = with_gradients.empty() ? entry.trace.captures : with_gradients;
  if (!with_gradients.empty() &&
      record::written_overlaps(call.inputs(), captures, entry.guards.access) != entry.guards.overlaps)
    return {PlanResult::Status::Missed};
  if (planned.step) planned.step->drop_unread();

  const std::vector<at::Tensor> sources = joint ? sources_of(entry.trace, call) : std::vector<at::Tensor>();
  Account::Loan& loan = joint ? *joint->loan : entry.usage->loan;
  const auto history =
      joint ? history_for(subject_of(entry.trace, *planned.gradients, call), sources, std::move(joint), threads)
            : nullptr;

  PlanResult result;
  // Autograd forbids writing to a view made under `no_grad`, so gradients stay on where there is nothing to follow.
  const bool gradients = entry.guards.grad_enabled &&
                         std::ranges::find(entry.guards.requires_grad, true) == entry.guards.requires_grad.end();
  const bool ran = call.run_plan(entry.guards.host.get(), [&] {
    const c10::AutoGradMode mode(gradients);
    const record::WithoutAutocast as_recorded;
    try {
      const Account::Saving saving(*account_, loan, std::ssize(entry.trace.guarded->trace.nodes));
      const auto between_steps = [&] { call.check_for_interrupt(); };
      result = history
                   ? history->forward(sources, between_steps)
                   : planned.plan->run(call.inputs(), captures, threads, symbols_of(entry.trace, call), between_steps);
    } catch (const Interrupted&) {
      throw;
    } catch (const std::exception& error) {
      call.pass_on_interrupt(error);
      result.status = PlanResult::Status::Faulted;
    }
  });
  if (!ran) result.status = PlanResult::Status::Outdated;
  if (result.status != PlanResult::Status::Done) return result;
  bump_versions(entry, call.inputs(), captures);
  if (history) {
    history->adopt(result.outputs);
  } else if (planned.gradients) {
    restore_history(entry.trace, *planned.gradients, call, result.outputs);
  } else if (planned.step) {
    planned.step->assign(result.outputs);
  }
  return result;
}

}  // namespace kiln::runtime
