#include "runtime/engine/engine.h"

#include <c10/util/ScopeExit.h>
#include <kiln/error.h>

#include <algorithm>

#include "runtime/engine/layer_names.h"
#include "runtime/engine/replay.h"
#include "runtime/plan/bound_plan.h"
#include "runtime/plan/folds.h"
#include "runtime/plan/thread_limit.h"
#include "runtime/record/interception.h"
#include "runtime/record/recorder.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

Options checked(const Options& options) {
  if (options.max_plans < 1)
    throw Error("max_plans must be at least 1, but it is " + std::to_string(options.max_plans));
  if (options.threads < 0) {
    throw Error("threads must be positive, or 0 to follow PyTorch, but it is " + std::to_string(options.threads));
  }
  return options;
}

Store::Version first_version(const Engine::Contents& contents, Replayable origin,
                             const std::shared_ptr<const HostGuard>& guard) {
  Store::Version version{std::make_shared<const Weights>(contents.weights)};
  for (const BoundTrace& trace : contents.traces) {
    version.entries.push_back(std::make_shared<const Entry>(trace, Guards{guard}, origin, /*is_saved=*/true));
  }
  return version;
}

}  // namespace

Engine::Engine(const Contents& contents, bool has_original, Commons commons,
               const std::shared_ptr<const HostGuard>& loaded_guard)
    : has_original_(has_original),
      context_{checked(contents.options), contents.name,
               Store(first_version(contents, has_original ? Replayable::LoadedWithOriginal : Replayable::LoadedAlone,
                                   loaded_guard),
                     contents.options.max_plans),
               std::move(commons)},
      source_(has_original ? make_original_source(context_) : make_file_source(context_)) {
  spare_named_layers(contents.weights);
}

/// An engine that runs a part of a model has no weights of its own, and leaves this to that of the whole.
void Engine::spare_named_layers(const Weights& weights) {
  if (!weights.empty() && !options().full_precision.empty())
    commons().memory->spared.assign(spared_weights(options(), weights));
}

Outcome Engine::call(Call& call) {
  const Store::VersionPtr version = context_.store.current();
  // Inside another wrapper's trace, this one's ops belong to that trace, and so they do where both are followed.
  if (record::Recorder::is_recording() || (record::Interception::is_following() && call.is_unguarded())) {
    return with_source(call, *version, [&](Call& reached) { return source_->run(reached, [] { return Outcome(); }); });
  }
  // Otherwise this wrapper's own plans serve it better than the other's would.
  std::optional<record::Interception::Pause> unfollowed;
  if (record::Interception::is_following()) unfollowed.emplace();
  if (const auto obstacle = obstacle_to(call)) return fall_back(call, *version, *obstacle);
  if (call.inputs().empty() && passes_plain_data_) return fall_back(call, *version, Fallback::for_plain_data());

  const Candidates candidates(call, *version, pace_.is_deep_in_rest());
  if (auto outcome = serve_compiled(call, candidates, version)) return std::move(*outcome);
  if (const Entry* entry = candidates.unplanned;
      entry != nullptr && has_original_ && entry->fallback()->is_followed()) {
    note_reuse(*entry);
    if (!entry->usage->habit) ++entry->usage->fallbacks;
    return follow_call(call, *entry->fallback(), entry->usage->habit.get());
  }
  if (const auto reason = reason_not_to_trace(call, candidates, *version)) return fall_back(call, *version, *reason);
  return with_source(call, *version, [&](Call& reached) {
    auto outcome = has_original_ || options().precision == Precision::Full ? std::nullopt : warm_up_and_serve(reached);
    return outcome ? std::move(*outcome) : trace_and_serve(reached, *version);
  });
}

/// A replay computes in full precision, and one that changes state cannot be followed by a run of the plan.
std::optional<Outcome> Engine::warm_up_and_serve(Call& reached) {
  pin(reached, /*with_plan=*/true, Example::Given);
  const Store::VersionPtr version = context_.store.current();
  const Candidates candidates(reached, *version);
  return serve_compiled(reached, candidates, version);
}

std::optional<Outcome> Engine::call_compiled(Call& call) {
  if (obstacle_to(call)) return std::nullopt;
  const Store::VersionPtr version = context_.store.current();
  const Candidates candidates(call, *version);
  for (const Entry* entry : candidates.planned) {
    if (auto outcome = try_plan(*entry, call, version)) return outcome;
  }
  return std::nullopt;
}

std::unique_ptr<BoundPlan> Engine::bind_plan(Call& call) {
  if (obstacle_to(call)) return nullptr;
  const Store::VersionPtr version = context_.store.current();
  const Candidates candidates(call, *version);
  const Entry* entry = candidates.planned.empty() ? nullptr : candidates.planned.front();
  return entry != nullptr && entry->plan() && !entry->guards.host ? planner_.bind(*entry, call) : nullptr;
}

std::optional<Outcome> Engine::serve_compiled(Call& call, const Candidates& candidates,
                                              const Store::VersionPtr& version) {
  TraceBudget& budget = context_.budget;
  if (candidates.has_all_sides() && !context_.options.strict && budget.guards_keep_missing() &&
      !budget.is_time_to_retry()) {
    return std::nullopt;
  }
  for (const Entry* entry : candidates.planned) {
    if (auto outcome = try_plan(*entry, call, version)) return outcome;
  }
  if (candidates.unplanned != nullptr || candidates.has_all_sides()) return std::nullopt;
  return try_plans_on_copies(call, *version);
}

/// Nothing where a value guard missed.
std::optional<Outcome> Engine::try_plan(const Entry& stored, Call& call, const Store::VersionPtr& version) {
  if (stored.trains()) return try_training(stored, call, version);
  EntryPtr completed;
  if (!stored.plan()) {
    if (!context_.options.compile_on_call) return fall_back(call, *version, Fallback::for_lack_of_warm_up());
    touch(stored);
    if (!always_compiles(options()) && !context_.budget.compiles_when_it_recurs(stored))
      return fall_back(call, *version, Fallback::for_new_sizes());
    completed = planner_.complete(stored, call, *version, &stored);
    if (const Fallback* fallback = completed->fallback()) return fall_back(call, *version, *fallback);
    if (!completed->plan_serves(call.inputs())) return std::nullopt;
  }
  const Entry& entry = completed ? *completed : stored;
  return outcome_of(planner_.run(entry, call), entry, call, version, /*is_stored=*/!completed);
}

/// An entry that `is_stored` lives as long as the version does.
std::optional<Outcome> Engine::outcome_of(PlanResult result, const Entry& entry, Call& call,
                                          const Store::VersionPtr& version, bool is_stored) {
  if (result.status == PlanResult::Status::Missed) return std::nullopt;
  if (result.status == PlanResult::Status::Outdated) {
    return fall_back(call, *version, {Fallback::Kind::Race, "it was changed while the call waited for its lock"});
  }
  if (result.status == PlanResult::Status::Faulted) {
    // The source nearly always throws eager's own error here, which `strict` must not hide.
    return with_source(call, *version, [&](Call& reached) {
      const ThreadLimit limit(context_.options.threads);
      reached.run_original();
      return count_fallback(reached, {.reason = "its plan met an error that the model handles or avoids"});
    });
  }
  note_reuse(entry);
  context_.budget.note_guards_held();
  context_.ledger.count_compiled_call();
  if (entry.planned()->step) {
    context_.ledger.count_backward_pass();
    context_.budget.note_step_reused();
  }
  // Every thread would write to the trace's own count of references, but the version has one for each shard.
  const auto& guarded = entry.trace.guarded;
  return Outcome{!is_stored ? guarded : std::shared_ptr<const ir::GuardedTrace>(version, guarded.get()),
                 std::move(result.outputs), entry.guards.host};
}

/// Plans for a declared range want dense inputs.
std::optional<Outcome> Engine::try_plans_on_copies(Call& call, const Store::Version& version) {
  const BoundTrace* declared = source_->declared_for(call, version);
  if (declared == nullptr) return std::nullopt;
  const std::vector<at::Tensor> copies = restrided(call.inputs(), dense_specs(*declared->guarded, call.inputs()));
  ReplayCall on_copies(call, copies, *declared);
  const Candidates candidates(on_copies, version);
  for (const Entry* entry : candidates.planned) {
    if (!entry->planned()->takes_copies || !entry->plan()) continue;
    PlanResult result = planner_.run(*entry, on_copies);
    if (result.status != PlanResult::Status::Done) continue;
    note_reuse(*entry);
    context_.ledger.count_compiled_call();
    return Outcome{entry->trace.guarded, std::move(result.outputs), entry->guards.host};
  }
  return std::nullopt;
}

std::optional<Fallback> Engine::reason_not_to_trace(Call& call, const Candidates& candidates,
                                                    const Store::Version& version) {
  if (candidates.unplanned != nullptr) {
    note_reuse(*candidates.unplanned);
    ++candidates.unplanned->usage->fallbacks;
    return *candidates.unplanned->fallback();
  }
  if (candidates.has_all_sides()) {
    context_.budget.note_guards_missed();
    return Fallback::untraceable("the tensor values that steer it keep changing");
  }
  return source_->reason_not_to_trace(call, candidates, version);
}

Outcome Engine::fall_back(Call& call, const Store::Version& version, const Fallback& fallback) {
  if (has_original_ && fallback.is_followed()) return follow_call(call, fallback, nullptr);
  return with_source(call, version, [&](Call& reached) {
    const ThreadLimit limit(context_.options.threads);
    return source_->run(reached, [&] { return count_fallback(reached, fallback); });
  });
}

Outcome Engine::with_source(Call& call, const Store::Version& version, Source::Serve serve) {
  return source_->reach(call, version, serve, [&](Call& adapted) { return this->call(adapted); });
}

void Engine::announce(Call& call, const Fallback& fallback) {
  if (const std::string warning = source_->note(fallback); !warning.empty()) call.warn(warning);
}

Outcome Engine::count_fallback(Call& call, const Fallback& fallback) {
  announce(call, fallback);
  context_.ledger.count_fallback_call();
  return {.untraceable = fallback.kind == Fallback::Kind::Untraceable};
}

std::string Engine::note_fallback(const std::string& reason) {
  std::string warning = source_->note({.reason = reason});
  context_.ledger.count_fallback_call();
  return warning;
}

void Engine::touch(const Entry& entry) {
  // Only a change of entry moves the clock, so the threads of a steady server write to no shared line here.
  if (entry.usage->last_call.load(std::memory_order_relaxed) != clock_.load(std::memory_order_relaxed)) {
    entry.usage->last_call.store(++clock_, std::memory_order_relaxed);
  }
}

void Engine::note_reuse(const Entry& entry) {
  touch(entry);
  if (entry.usage->reused.load(std::memory_order_relaxed) || entry.usage->reused.exchange(true)) return;
  // A model that changes itself once after each reload must not add up to one that never settles.
  if (entry.planned()) context_.store.drop_unused_refusals(entry.trace.guarded->signature);
}

void Engine::record_example(Call& call) { prepare(call, /*with_plan=*/false, Example::Given); }

void Engine::warm_up(Call& call, Example example) { prepare(call, /*with_plan=*/true, example); }

void Engine::prepare(Call& call, bool with_plan, Example example) {
  if (record::Recorder::is_recording()) return;
  const record::Interception::Pause unfollowed;
  if (const auto obstacle = obstacle_to(call)) {
    announce(call, *obstacle);
    return;
  }
  const auto pin_reached = [&](Call& reached) {
    pin(reached, with_plan, example);
    return Outcome();
  };
  const auto prepare_again = [&](Call& adapted) {
    prepare(adapted, with_plan, example);
    return Outcome();
  };
  source_->reach(call, *context_.store.current(), pin_reached, prepare_again);
  // The user asked for this work, so later calls do not have to repay it.
  context_.account.forgive();
}

void Engine::pin(Call& reached, bool with_plan, Example example) {
  const auto follow_too = [&](c10::function_ref<void()> run) {
    return run_followed(
        reached, {.is_recorded = true, .defers = false, .is_warm_up = with_plan, .may_compile = with_plan}, run, true);
  };
  if (reached.is_unguarded()) reached.follow_recorded_run = follow_too;
  const auto stop_following = c10::make_scope_exit([&] { reached.follow_recorded_run = nullptr; });
  const DryRun run = [&] {
    const ThreadLimit limit(options().threads);
    const PhaseTimes::Span span(*context_.ledger.times(), PhaseTimes::Phase::Trace);
    return source_->dry_run(reached, example);
  }();
  if (run.recorded.is_new_trace) context_.ledger.count_trace();
  const Store::Version& version = *run.version;
  auto fresh = entry_from(run.recorded, reached, version);
  const bool will_be_followed = has_original_ && fresh && fresh->fallback() && fresh->fallback()->is_followed();
  if (with_plan && (reached.is_unguarded() ? run.recorded.followed.unplanned > 0 : will_be_followed)) {
    reached.follow_recorded_run = follow_too;
    warm_up_segments(reached, example);
  }
  if (!fresh || (fresh->trace.has_symbols() && !with_plan)) return;
  const auto twin = std::ranges::find_if(version.entries, [&](const EntryPtr& stored) {
    return stored->is_twin_of(*fresh) && stored->is_current() && stored->plan_serves(reached.inputs());
  });
  const Entry* replaced = twin == version.entries.end() ? nullptr : twin->get();
  if (replaced != nullptr && replaced->planned() && fresh->planned())
    fresh->planned()->plan = replaced->planned()->plan;
  fresh->is_pinned = true;
  fresh->usage->reused = true;

  EntryPtr entry;
  if (with_plan && !fresh->plan() && !fresh->trains()) {
    entry = planner_.complete(std::move(*fresh), reached, version, replaced);
  } else {
    entry = std::make_shared<const Entry>(std::move(*fresh));
    const Store::VersionPtr outdated = context_.store.add(entry, version.weights.get(), replaced);
  }
  if (entry->is_refused()) announce(reached, *entry->fallback());
  if (entry->falls_back_for(Fallback::Kind::Untraceable) && has_original_ && !with_plan) {
    reached.warn("kiln has no trace of " + context_.name + " to save, because " + entry->fallback()->reason + ".");
  }
  if (with_plan && entry->trains() && entry->matches(reached)) {
    std::ignore = planner_.joint_plan(*entry, reached, JointPlanner::Leave::AtAnyCost);
  } else if (with_plan && entry->is_pure() && entry->plan() && entry->plan_serves(reached.inputs())) {
    static_cast<void>(planner_.run(*entry, reached));
  }
}

RecordedCall Engine::dry_run(Call& call) {
  const auto refusal = [&](const std::string& reason) {
    return NotTraceable(context_.name + " cannot have dynamic sizes, because " + reason + ".");
  };
  if (record::Recorder::is_recording()) throw refusal("they are declared while a compiled model is traced");
  const record::Interception::Pause unfollowed;
  if (const auto obstacle = obstacle_to(call)) throw refusal(obstacle->reason);
  RecordedCall recorded = runtime::dry_run(call, context_.store, Example::Given).recorded;
  if (const Fallback* fallback = recorded.entry.fallback()) throw refusal(fallback->reason);
  if (!recorded.effect.empty()) throw refusal(recorded.effect);
  return recorded;
}

Probe Engine::probe(Call& call) {
  const record::Interception::Pause unfollowed;
  const follow::Occasion occasion{
      .planner = &segment_planner_, .is_recorded = true, .may_compile = false, .is_probe = true};
  return probe_call(call, *weights(), occasion);
}

std::string Engine::difference(Call& call, Declaration declaration) {
  const RecordedCall original = dry_run(call);
  const auto rows = weights();
  const Entry entry = declared_entry(std::move(declaration), call, original.entry, *rows);
  return RangeCheck(call, entry, *rows).difference_from(original);
}

void Engine::declare(Call& example, Declaration declaration) {
  const RecordedCall original = dry_run(example);
  const auto rows = weights();
  const auto entry =
      std::make_shared<const Entry>(declared_entry(std::move(declaration), example, original.entry, *rows));
  if (const std::string clause = RangeCheck(example, *entry, *rows).difference_from(original); !clause.empty()) {
    throw NotTraceable(context_.name + " cannot have dynamic sizes, because on the example " + clause + ".");
  }
  context_.ledger.count_trace();
  const Store::VersionPtr outdated = context_.store.add(entry, rows.get());
}

void Engine::bind(Weights weights) {
  spare_named_layers(weights);
  context_.store.bind(std::move(weights));
}

void Engine::reset() {
  forget_traces();
  segment_planner_.reset();
  joint_planner_.reset();
  pace_.reset();
}

void Engine::forget_traces() {
  context_.store.reset();
  context_.budget.forgive();
  has_contradicted_itself_ = false;
}

Engine::Contents Engine::snapshot() const {
  const Store::VersionPtr version = context_.store.current();
  return {context_.options, context_.name, *version->weights, version->traces_to_save()};
}

std::vector<std::shared_ptr<const ir::GuardedTrace>> Engine::traces() const {
  const Store::VersionPtr version = context_.store.current();
  std::vector<std::shared_ptr<const ir::GuardedTrace>> traces;
  for (const EntryPtr& entry : version->entries) {
    if (entry->is_saved) traces.push_back(entry->trace_to_save().guarded);
  }
  return traces;
}

Report Engine::report() const {
  Report report = context_.ledger.report();
  report.name = context_.name;
  for (const auto& guarded : traces()) {
    std::string line = describe(*guarded);
    if (std::ranges::find(report.signatures, line) == report.signatures.end())
      report.signatures.push_back(std::move(line));
  }
  return report;
}

}  // namespace kiln::runtime
