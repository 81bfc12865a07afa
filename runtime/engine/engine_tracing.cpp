// The part of the engine that records a call, and decides what is kept of it.

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "runtime/engine/engine.h"
#include "runtime/plan/thread_limit.h"
#include "runtime/record/skimming.h"

namespace kiln::runtime {

Outcome Engine::trace_and_serve(Call& reached, const Store::Version& version) {
  const Relatives relatives = source_->relatives_of(reached, version);
  RecordedCall recorded = record_real_call(reached, version, relatives);
  const follow::FollowedRun& followed = recorded.followed;
  const bool ran_plans = followed.plans_run > 0 && followed.unplanned == 0;
  std::optional<Entry> fresh = entry_from(recorded, reached, version);
  EntryPtr entry = fresh ? confirm_or_fit(*fresh, reached, version, relatives) : nullptr;
  if (recorded.is_new_trace && !entry) context_.ledger.count_trace();
  if (fresh && !entry) entry = keep(std::move(*fresh), reached, version, relatives.any(), ran_plans);

  Outcome outcome;
  if (const Fallback* fallback = entry ? entry->fallback() : nullptr) {
    const bool is_followed_quietly = fallback->is_followed() && fallback->is_expected() && has_original_;
    const bool was_served = fallback->is_followed() && ran_plans && relatives.any() && !options().strict;
    if (!is_followed_quietly && !was_served) {
      outcome = count_fallback(reached, *fallback);
    } else if (reached.is_unguarded() || ran_plans) {
      count_followed(reached, followed, *fallback);
    }
  } else if (ran_plans && relatives.any()) {
    count_followed(reached, followed, Fallback::for_new_sizes());
  } else if (entry && entry->is_pure() && entry->plan()) {
    if (auto compiled = serve_again(*entry, reached)) return std::move(*compiled);
  }
  if (recorded.lost_history)
    planner_.restore_history(recorded.entry.trace, *recorded.lost_history, reached, recorded.outputs);
  outcome.outputs = std::move(recorded.outputs);
  return outcome;
}

/// A call whose like has come at other sizes is followed as well, so that recording it takes no eager arithmetic.
RecordedCall Engine::record_real_call(Call& reached, const Store::Version& version, const Relatives& relatives) {
  const bool sizes_vary = relatives.any() && !reached.is_tentative();
  const auto follow_too = [&](c10::function_ref<void()> run) {
    return run_followed(
        reached, {.is_recorded = true, .defers = sizes_vary, .sizes_vary = sizes_vary && !reached.is_unguarded()}, run,
        /*takes_footprint=*/reached.is_unguarded());
  };
  if (reached.is_unguarded() || (sizes_vary && !reached.is_training_step())) reached.follow_recorded_run = follow_too;
  // Guards of its own serve a run only if it may get a plan of its own.
  const bool gets_no_plan =
      relatives.has_fitted() || !context_.account.allows(Account::Stake::Guess, relatives.op_count());
  const Precedents precedents{relatives.guards(), gets_no_plan};
  if (sizes_vary) reached.precedents = &precedents;
  const auto restore = c10::make_scope_exit([&] {
    reached.follow_recorded_run = nullptr;
    reached.precedents = nullptr;
  });

  const ThreadLimit limit(options().threads);
  const PhaseTimes::Span span(*context_.ledger.times(), PhaseTimes::Phase::Trace);
  const Account::Expense expense(context_.account);
  context_.budget.note_trace();
  return source_->record(reached, version);
}

std::string Engine::rehearse(Call& call) {
  if (const auto obstacle = obstacle_to(call)) return obstacle->reason;
  const ThreadLimit limit(options().threads);
  const PhaseTimes::Span span(*context_.ledger.times(), PhaseTimes::Phase::Trace);
  const Store::VersionPtr version = context_.store.current();
  const Relatives relatives(call, *version);
  const Precedents precedents{relatives.guards(), /*may_suffice=*/true};
  const auto skim = [&](c10::function_ref<void()> run) {
    record::skim(call.inputs(), run);
    return follow::FollowedRun();
  };
  const auto restore = c10::make_scope_exit([&] {
    call.follow_recorded_run = nullptr;
    call.precedents = nullptr;
  });
  // What the model fills on its first call must get real values.
  const bool is_first = precedents.guards.empty();
  if (!is_first) {
    call.follow_recorded_run = skim;
    call.precedents = &precedents;
  }
  RecordedCall recorded =
      is_first ? runtime::dry_run(call, context_.store, Example::Given).recorded : rehearsal(call, *version->weights);
  if (const Fallback* fallback = recorded.entry.fallback()) return fallback->reason;
  if (!recorded.effect.empty()) return recorded.effect;
  if (recorded.is_random) return "it draws random numbers";

  Entry& fresh = recorded.entry;
  fresh.usage->last_call = ++clock_;
  if (fresh.is_current() && !confirm_or_fit(fresh, call, *version, relatives)) {
    context_.ledger.count_trace();
    const Store::VersionPtr outdated =
        context_.store.add(std::make_shared<const Entry>(std::move(fresh)), version->weights.get());
  }
  // The host asked for the plan, so later calls do not have to repay it.
  context_.account.forgive();
  return {};
}

/// Gives the fitted entry that the run bears out, if there is one. Otherwise it may make `fresh` a fitted entry.
EntryPtr Engine::confirm_or_fit(Entry& fresh, Call& reached, const Store::Version& version,
                                const Relatives& relatives) {
  if (!relatives.any() || !fresh.planned() || !fresh.is_current()) return nullptr;
  Relatives::Outcome taken = relatives.take(fresh, reached.inputs());
  if (taken.confirmed != nullptr) return *std::ranges::find(version.entries, taken.confirmed, &EntryPtr::get);
  if (taken.fitted) fresh = std::move(*taken.fitted);
  if (!taken.absorbed.empty())
    context_.store.remove([&](const Entry& old) { return std::ranges::count(taken.absorbed, &old) != 0; });
  return nullptr;
}

/// Stores the entry. Its plan is left for later where the call needs none, or where it is unlikely to repay.
EntryPtr Engine::keep(Entry fresh, Call& reached, const Store::Version& version, bool sizes_vary, bool ran_plans) {
  if (!fresh.trains() && (!fresh.planned() || !has_original_ || (fresh.trace.has_symbols() && !fresh.is_fitted())))
    return planner_.complete(std::move(fresh), reached, version);

  // A run that the host could not vouch for is kept only so that a save records it again.
  const bool wants_plan = !fresh.plan() && !fresh.trains() && (!sizes_vary || (!ran_plans && fresh.is_current()));
  if (wants_plan && (always_compiles(options()) || context_.budget.compiles_at_first_sight(fresh, sizes_vary)))
    return planner_.complete(std::move(fresh), reached, version);
  auto entry = std::make_shared<const Entry>(std::move(fresh));
  const Store::VersionPtr outdated = context_.store.add(entry, version.weights.get());
  return entry;
}

/// The plan's outputs, not the recorded ones, so that the first call agrees with later ones to the bit.
std::optional<Outcome> Engine::serve_again(const Entry& entry, Call& reached) {
  if (!entry.plan_serves(reached.inputs())) return try_plans_on_copies(reached, *context_.store.current());
  PlanResult result = planner_.run(entry, reached);
  if (result.status != PlanResult::Status::Done) return std::nullopt;
  context_.ledger.count_compiled_call();
  return Outcome{entry.trace.guarded, std::move(result.outputs), entry.guards.host};
}

/// Nothing where the next call should be recorded afresh.
std::optional<Entry> Engine::entry_from(const RecordedCall& recorded, const Call& call, const Store::Version& version) {
  Entry entry = recorded.replacement.value_or(recorded.entry);
  if (entry.fallback() && entry.fallback()->kind == Fallback::Kind::PlainData) passes_plain_data_ = true;
  // What was recorded refers to rows that are gone.
  if (!entry.is_refused() && weights() != version.weights) return std::nullopt;
  entry.usage->last_call = ++clock_;
  if (recorded.may_settle && !context_.budget.had_second_chance(entry.trace.guarded->signature)) {
    if (!entry.is_saved) return std::nullopt;
    entry.service = Replayable::Unsettled;
    return entry;
  }
  const Planned* planned = entry.planned();
  if (const auto gradients = planned != nullptr ? planned->gradients : nullptr)
    gradients->habits = joint_planner_.habits_of(*gradients->derivation, entry.is_pure() && looks_like_inference(call));
  if (planned == nullptr || (!call.is_unguarded() && recorded.effect.empty())) return entry;
  if (!call.is_unguarded()) {
    entry.service = Fallback{Fallback::Kind::Unguarded, recorded.effect};
  } else if (!entry.trace.has_symbols()) {
    entry.service = Fallback::for_lack_of_guards();
    follow::Footprint footprint = recorded.followed.footprint;
    footprint.keep_only(entry.trace.captures);
    entry.usage->habit = std::make_unique<Habit>(std::move(footprint));
    drop_contradicted(entry);
  } else {
    return std::nullopt;
  }
  return entry;
}

}  // namespace kiln::runtime
