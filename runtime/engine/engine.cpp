#include "runtime/engine/engine.h"

#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>

#include "runtime/autograd/lazy_backward.h"
#include "runtime/engine/candidates.h"
#include "runtime/engine/declared.h"
#include "runtime/engine/fallback.h"
#include "runtime/engine/planner.h"
#include "runtime/engine/random_reads.h"
#include "runtime/engine/replay.h"
#include "runtime/engine/shape_advice.h"
#include "runtime/engine/signature.h"
#include "runtime/engine/trace_budget.h"
#include "runtime/engine/tracing.h"
#include "runtime/plan/thread_limit.h"
#include "runtime/record/recorder.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

using Service = Entry::Service;

/// A trace of a training step serves only a file that is trained without its original, so a few are enough.
bool has_enough_training_traces(const Call& call, const Store::Version& version) {
  const auto is_of_such_a_step = [&](const EntryPtr& entry) {
    return entry->service == Service::Gradients && entry->guarded->signature.training == call.training();
  };
  return c10::GradMode::is_enabled() && !looks_like_inference(call) &&
         std::ranges::count_if(version.entries, is_of_such_a_step) >= TraceBudget::kMostTrainingTraces;
}

Options checked(const Options& options) {
  if (options.max_plans < 1)
    throw Error("max_plans must be at least 1, but it is " + std::to_string(options.max_plans));
  if (options.threads < 0) {
    throw Error("threads must be positive, or 0 to follow PyTorch, but it is " + std::to_string(options.threads));
  }
  return options;
}

std::size_t hash_of(const ir::Signature& signature) { return std::hash<std::string>()(describe(signature)); }

}  // namespace

class Engine::Impl {
 public:
  Impl(const serialize::State& state, bool has_original, const std::shared_ptr<const HostGuard>& loaded_guard)
      : options(checked(state.options)),
        name(state.name),
        has_original(has_original),
        store(state, has_original, loaded_guard),
        planner_(options, store, ledger),
        budget_(options.max_plans) {}

  Outcome call(Call& call) {
    const Store::VersionPtr version = store.current();
    // Inside another wrapper's trace, this one's ops belong to that trace.
    if (record::Recorder::is_recording()) {
      return with_source(call, *version, [](Call& source) {
        source.run_original();
        return Outcome();
      });
    }
    if (const auto obstacle = obstacle_to(call)) return fall_back(call, *version, *obstacle);
    if (call.inputs().empty() && passes_plain_data_) return fall_back(call, *version, Fallback::for_plain_data());

    const Candidates candidates(call, *version);
    const bool has_all_sides = candidates.planned.size() >= TraceBudget::kMostSides;
    if (!has_all_sides || !is_hopeless()) {
      for (const Entry* entry : candidates.planned) {
        if (auto outcome = try_plan(*entry, call, version)) return std::move(*outcome);
      }
    }
    if (candidates.unplanned != nullptr) {
      note_reuse(*candidates.unplanned);
      ++candidates.unplanned->usage->fallbacks;
      return fall_back(call, *version, fallback_of(*candidates.unplanned));
    }
    if (has_all_sides) {
      budget_.note_guards_missed();
      return fall_back(call, *version, {Fallback::Kind::Untraceable, "the tensor values that steer it keep changing"});
    }
    if (auto outcome = serve_as_declared(call, *version)) return std::move(*outcome);
    if (!options.compile_on_call) return fall_back(call, *version, Fallback::for_lack_of_warm_up());
    const auto excess = over_budget(call, candidates, *version);
    if (has_original) advice_.note_new_shape(name, call, *version, excess.has_value());
    if (excess) return fall_back(call, *version, *excess);
    return with_source(call, *version, [&](Call& source) { return trace_and_serve(source, *version); });
  }

  void prepare(Call& call, bool with_plan, Example example) {
    if (record::Recorder::is_recording()) return;
    if (const auto obstacle = obstacle_to(call)) {
      announce(call, *obstacle);
      return;
    }
    const Store::VersionPtr version = store.current();
    if (has_original) {
      pin(call, with_plan, example);
      return;
    }
    const auto pin_replay = [&](Call& replay) {
      pin(replay, with_plan, example);
      return Outcome();
    };
    const auto prepare_again = [&](Call& adapted) {
      prepare(adapted, with_plan, example);
      return Outcome();
    };
    serve_from_loaded(name, call, *version, {pin_replay, prepare_again});
  }

  void reset() {
    store.reset();
    budget_.forgive();
  }

  /// Throws under `strict`. Returns the warning that is due, if any.
  std::string note(const Fallback& fallback) {
    const bool is_new = ledger.add_reason(fallback.reason);
    if (options.strict && has_original && fallback.kind != Fallback::Kind::PlainData &&
        fallback.kind != Fallback::Kind::Race) {
      throw NotTraceable(name + " cannot run compiled, because " + fallback.reason +
                         ". Turn the strict option off to run the original instead.");
    }
    if (!is_new || fallback.is_expected()) return {};
    return "kiln runs " + name + (has_original ? " uncompiled" : " op by op") + ", because " + fallback.reason + ".";
  }

  const Options options;
  const std::string name;
  const bool has_original;
  Store store;
  Ledger ledger;

 private:
  using Serve = c10::function_ref<Outcome(Call&)>;

  bool is_hopeless() { return !options.strict && budget_.guards_keep_missing() && !budget_.is_time_to_retry(); }

  std::optional<Fallback> over_budget(Call& call, const Candidates& candidates, const Store::Version& version) {
    if (has_original) {
      if (has_enough_training_traces(call, version)) return Fallback::for_gradients();
      if (const Entry* refused = refused_for_random_reads(call, version)) return fallback_of(*refused);
      if (auto pause = TraceBudget::pause_after(candidates.outdated, candidates.past_pause)) {
        auto replaced = candidates.outdated;
        for (const Entry* entry : replaced) budget_.repay(*entry);
        replaced.push_back(candidates.past_pause);
        store.replace(replaced, std::make_shared<const Entry>(*pause));
        return fallback_of(*pause);
      }
    } else if (DeclaredFor(call, version).source == nullptr) {
      // A file has only so many signatures, but a range may need a plan for each of its sizes.
      return std::nullopt;
    }
    if (!options.strict && !budget_.admits_all() && !budget_.admits(hash_of(signature_of(call)))) {
      return Fallback{.reason = "its arguments' shapes or scalars keep changing; one that comes again is compiled"};
    }
    return std::nullopt;
  }

  void touch(const Entry& entry) {
    // Only a change of entry moves the clock, so the threads of a steady server write to no shared line here.
    if (entry.usage->last_call.load(std::memory_order_relaxed) != clock_.load(std::memory_order_relaxed)) {
      entry.usage->last_call.store(++clock_, std::memory_order_relaxed);
    }
  }

  void note_reuse(const Entry& entry) {
    touch(entry);
    if (!entry.usage->reused.load(std::memory_order_relaxed) && !entry.usage->reused.exchange(true))
      budget_.repay(entry);
  }

  /// Nothing where a value guard missed.
  std::optional<Outcome> try_plan(const Entry& stored, Call& call, const Store::VersionPtr& held) {
    const Store::Version& version = *held;
    EntryPtr completed;
    if (!stored.plan) {
      if (!options.compile_on_call) return fall_back(call, version, Fallback::for_lack_of_warm_up());
      touch(stored);
      completed = planner_.complete(stored, call, version, &stored);
      if (!completed->is_planned()) return fall_back(call, version, fallback_of(*completed));
    }
    const Entry& entry = completed ? *completed : stored;
    PlanResult result = planner_.run(entry, call);
    if (result.status == PlanResult::Status::Missed) return std::nullopt;
    if (result.status == PlanResult::Status::Faulted) return rerun_after_fault(call, version);
    if (result.status == PlanResult::Status::Outdated) {
      return fall_back(call, version, {Fallback::Kind::Race, "it was changed while the call waited for its lock"});
    }
    note_reuse(entry);
    budget_.note_guards_held();
    ledger.count_compiled_call();
    // Every thread would write to the trace's own count of references, but the version has one for each shard.
    return Outcome{completed ? entry.guarded : std::shared_ptr<const ir::GuardedTrace>(held, entry.guarded.get()),
                   std::move(result.outputs), entry.guard};
  }

  /// For a call that no plan serves as it is. Nothing where it is to be traced.
  std::optional<Outcome> serve_as_declared(Call& call, const Store::Version& version) {
    if (!has_original) return std::nullopt;
    const DeclaredFor declared(call, version);
    if (declared.source == nullptr) {
      if (declared.outdated != nullptr) advice_.note_outdated_ranges(name, call);
      if (declared.out_of_range == nullptr) return std::nullopt;
      return fall_back(call, version, {.reason = describe_misfit(*declared.out_of_range->guarded, call.inputs())});
    }
    const std::vector<at::Tensor> copies =
        restrided(call.inputs(), wanted_specs(*declared.source->guarded, call.inputs()));
    Replay on_copies(call, copies, *declared.source);
    const Candidates candidates(on_copies, version);
    for (const Entry* entry : candidates.planned) {
      if (!entry->takes_copies) continue;
      PlanResult result = planner_.run(*entry, on_copies);
      if (result.status != PlanResult::Status::Done) continue;
      note_reuse(*entry);
      ledger.count_compiled_call();
      return Outcome{entry->guarded, std::move(result.outputs), entry->guard};
    }
    return std::nullopt;
  }

  /// The source nearly always throws eager's own error here, which `strict` must not hide.
  Outcome rerun_after_fault(Call& call, const Store::Version& version) {
    return with_source(call, version, [&](Call& source) {
      run_source(source);
      return count_fallback(source, {.reason = "its plan met an error that the model handles or avoids"});
    });
  }

  void run_source(Call& source) const {
    const ThreadLimit limit(options.threads);
    source.run_original();
  }

  void announce(Call& call, const Fallback& fallback) {
    if (const std::string warning = note(fallback); !warning.empty()) call.warn(warning);
  }

  Outcome count_fallback(Call& call, const Fallback& fallback) {
    announce(call, fallback);
    ledger.count_fallback_call();
    return {.untraceable = fallback.kind == Fallback::Kind::Untraceable};
  }

  Outcome fall_back(Call& call, const Store::Version& version, const Fallback& fallback) {
    if (has_original) {
      Outcome outcome = count_fallback(call, fallback);
      run_source(call);
      return outcome;
    }
    return with_source(call, version, [&](Call& source) {
      run_source(source);
      return count_fallback(source, fallback);
    });
  }

  /// `run` records the source.
  Tracing record(Call& source, const Store::Version& version, c10::function_ref<Tracing()> run) const {
    const ThreadLimit limit(options.threads);
    const PhaseTimes::Span recording(*ledger.times(), PhaseTimes::Phase::Trace);
    std::optional<Rehearsal> rehearsal;
    if (const Entry* declared = has_original ? DeclaredFor(source, version).source : nullptr) {
      rehearsal.emplace(source, *declared, *version.table);
    }
    Tracing tracing = run();
    if (rehearsal) tracing.general = rehearsal->confirmed_by(tracing);
    return tracing;
  }

  /// Nothing where the next call should be recorded afresh.
  std::optional<Entry> entry_from(Tracing& tracing, const Store::Version& version) {
    if (has_original && !tracing.general) ledger.count_trace();
    Entry entry = tracing.general.value_or(tracing.entry);
    if (tracing.met_no_tensor && has_original) {
      refuse(entry, Fallback::for_plain_data().reason);
      entry.is_saved = false;
      passes_plain_data_ = true;
    }
    if (entry.service != Service::Refused && store.current()->table != version.table) {
      // What was recorded refers to rows that are gone.
      return std::nullopt;
    }
    if (tracing.may_settle && !tracing.met_no_tensor && !budget_.had_second_chance(hash_of(entry.guarded->signature))) {
      return std::nullopt;
    }
    if (entry.service == Service::Refused && has_original && !entry.is_saved) entry = entry.hollow();
    entry.usage->last_call = ++clock_;
    return entry;
  }

  Outcome trace_and_serve(Call& source, const Store::Version& version) {
    Tracing tracing = record(source, version, [&] {
      return source.is_tentative() ? trace_tentatively(source, *version.table)
                                   : trace_call(source, *version.table, !has_original, nullptr);
    });
    Outcome outcome;
    if (auto fresh = entry_from(tracing, version)) {
      budget_.borrow(*fresh);
      const EntryPtr entry = planner_.complete(std::move(*fresh), source, version);
      if (!entry->is_planned()) {
        outcome = count_fallback(source, fallback_of(*entry));
      } else if (!entry->has_effects() && !entry->plan_serves(source.inputs())) {
        if (auto on_copies = serve_as_declared(source, *store.current())) return std::move(*on_copies);
      } else if (!entry->has_effects()) {
        // The plan's outputs, not the recorded ones, so that the first call agrees with later ones to the bit.
        PlanResult result = planner_.run(*entry, source);
        if (result.status == PlanResult::Status::Done) {
          ledger.count_compiled_call();
          return {entry->guarded, std::move(result.outputs), entry->guard};
        }
      }
    }
    if (tracing.lost_history) attach_lazy_backward(tracing.entry, source.inputs(), tracing.outputs);
    outcome.outputs = std::move(tracing.outputs);
    return outcome;
  }

  void pin(Call& source, bool with_plan, Example example) {
    Store::VersionPtr version = store.current();
    const Store::VersionPtr before = version;
    Tracing tracing = record(source, *before, [&] {
      if (!has_original) return dry_replay(source, *before->table);
      DryRun run = dry_run(source, store, example);
      version = std::move(run.version);
      return std::move(run.tracing);
    });
    auto fresh = entry_from(tracing, *version);
    if (!fresh || (fresh->has_symbols() && !with_plan)) return;
    const auto twin = std::ranges::find_if(version->entries, [&](const EntryPtr& stored) {
      return stored->is_twin_of(*fresh) && stored->is_current() && stored->plan_serves(source.inputs());
    });
    const Entry* replaced = twin == version->entries.end() ? nullptr : twin->get();
    if (replaced != nullptr) fresh->plan = replaced->plan;
    fresh->is_pinned = true;
    fresh->usage->reused = true;

    EntryPtr entry;
    if (with_plan && !fresh->plan) {
      entry = planner_.complete(std::move(*fresh), source, *version, replaced);
    } else {
      entry = std::make_shared<const Entry>(std::move(*fresh));
      const Store::VersionPtr outdated = store.add(entry, version->table.get(), replaced);
    }
    if (entry->service == Service::Refused) announce(source, fallback_of(*entry));
    if (with_plan && entry->is_planned() && !entry->has_effects() && entry->plan_serves(source.inputs())) {
      static_cast<void>(planner_.run(*entry, source));
    }
  }

  /// Calls `serve` with a call whose original is the wrapper's source: the host's own, or the loaded trace that fits.
  Outcome with_source(Call& call, const Store::Version& version, Serve serve) {
    if (has_original) return serve(call);
    return serve_from_loaded(name, call, version, {serve, [&](Call& adapted) { return this->call(adapted); }});
  }

  Planner planner_;
  TraceBudget budget_;
  ShapeAdvice advice_;
  /// A call without tensors made none either, as a label's lookup does, so the like of it is not recorded again.
  std::atomic<bool> passes_plain_data_ = false;
  /// Orders the entries by their last use.
  std::atomic<std::uint64_t> clock_ = 0;
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): callers hand these over, and must not keep them alive.
Engine::Engine(serialize::State state, bool has_original, std::shared_ptr<const HostGuard> loaded_guard)
    : impl_(std::make_unique<Impl>(state, has_original, loaded_guard)) {}

Engine::~Engine() = default;

Outcome Engine::call(Call& call) { return impl_->call(call); }

void Engine::record_example(Call& call) { impl_->prepare(call, /*with_plan=*/false, Example::Given); }

void Engine::warm_up(Call& call, Example example) { impl_->prepare(call, /*with_plan=*/true, example); }

Tracing Engine::rehearse(Call& call) { return rehearse_original(impl_->name, call, impl_->store); }

std::string Engine::difference(Call& call, Declaration declaration) {
  return try_declaration(impl_->name, call, std::move(declaration), impl_->store).difference;
}

void Engine::declare(Call& example, Declaration declaration) {
  Trial trial = try_declaration(impl_->name, example, std::move(declaration), impl_->store);
  if (!trial.difference.empty()) {
    throw NotTraceable(impl_->name + " cannot have dynamic sizes, because on the example " + trial.difference + ".");
  }
  impl_->ledger.count_trace();
  const Store::VersionPtr outdated =
      impl_->store.add(std::make_shared<const Entry>(std::move(trial.entry)), trial.table.get());
}

std::string Engine::note_fallback(const std::string& reason) {
  std::string warning = impl_->note({.reason = reason});
  impl_->ledger.count_fallback_call();
  return warning;
}

void Engine::bind(std::vector<serialize::TableEntry> tensors) { impl_->store.bind(std::move(tensors)); }

std::shared_ptr<const Store::Table> Engine::table() const { return impl_->store.current()->table; }

void Engine::reset() { impl_->reset(); }

serialize::State Engine::snapshot(std::vector<bool> training) const {
  serialize::State state{impl_->options, impl_->name, std::move(training)};
  impl_->store.export_to(state);
  return state;
}

std::vector<std::shared_ptr<const ir::GuardedTrace>> Engine::traces() const {
  const Store::VersionPtr version = impl_->store.current();
  std::vector<std::shared_ptr<const ir::GuardedTrace>> traces;
  for (const EntryPtr& entry : version->entries) {
    if (entry->is_saved) traces.push_back(entry->guarded);
  }
  return traces;
}

Report Engine::report() const {
  Report report = impl_->ledger.report();
  report.name = impl_->name;
  for (const auto& guarded : traces()) {
    std::string line = describe(*guarded);
    if (std::ranges::find(report.signatures, line) == report.signatures.end())
      report.signatures.push_back(std::move(line));
  }
  return report;
}

const Options& Engine::options() const { return impl_->options; }

bool Engine::has_original() const { return impl_->has_original; }

}  // namespace kiln::runtime
