#include "runtime/engine/planner.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "compiler/codegen/target.h"
#include "runtime/autograd/lazy_backward.h"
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
void bump_versions(const Entry& entry, std::span<const at::Tensor> inputs) {
  for (std::size_t i = 0; i < entry.guards.access.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : entry.trace.captures[i - inputs.size()];
    if (entry.guards.access[i] == record::Access::Write && !tensor.is_inference())
      tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

bool Planner::build(Entry& entry, std::span<const at::Tensor> inputs) {
  Planned& planned = *entry.planned();
  PlanSettings settings = settings_for(entry.trace.captures, options_, commons_->memory);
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

PlanResult Planner::run(const Entry& entry, Call& call) const {
  PlanResult result;
  // Autograd forbids writing to a view made under `no_grad`, so gradients stay on where there is nothing to follow.
  const bool gradients = entry.guards.grad_enabled &&
                         std::ranges::find(entry.guards.requires_grad, true) == entry.guards.requires_grad.end();
  const bool ran = call.run_plan(entry.guards.host.get(), [&] {
    const c10::AutoGradMode mode(gradients);
    const record::WithoutAutocast as_recorded;
    try {
      const int threads = support::in_forked_child() ? 1 : options_.threads;
      c10::SmallVector<std::int64_t, 4> symbols;
      if (entry.trace.has_symbols()) symbols = RangeFit(entry.trace.guarded->trace, call.inputs()).symbols;
      const Account::Saving saving(*account_, entry.usage->loan, std::ssize(entry.trace.guarded->trace.nodes));
      result =
          entry.plan()->run(call.inputs(), entry.trace.captures, threads, symbols, [&] { call.check_for_interrupt(); });
    } catch (const Interrupted&) {
      throw;
    } catch (const std::exception& error) {
      call.pass_on_interrupt(error);
      result.status = PlanResult::Status::Faulted;
    }
  });
  if (!ran) result.status = PlanResult::Status::Outdated;
  if (result.status != PlanResult::Status::Done) return result;
  bump_versions(entry, call.inputs());
  if (const std::vector<bool>& wanted = entry.planned()->lazy_backward; !wanted.empty()) {
    attach_lazy_backward(entry.trace.guarded, call.inputs(), entry.trace.captures, wanted, result.outputs);
  }
  return result;
}

}  // namespace kiln::runtime
