// The part of the engine that follows the original.

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/engine/engine.h"
#include "runtime/follow/follower.h"
#include "runtime/plan/thread_limit.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

int threads_for(const Options& options) { return support::in_forked_child() ? 1 : options.threads; }

}  // namespace

Outcome Engine::follow_call(Call& call, const Fallback& fallback, Habit* habit) {
  const bool is_untraceable = fallback.kind == Fallback::Kind::Untraceable;
  if (is_untraceable && options().strict) announce(call, fallback);
  const ThreadLimit limit(options().threads);
  if (!always_compiles(options()) && pace_.rests()) {
    // The model may change unseen meanwhile, and a save would then write what it no longer does.
    if (habit != nullptr) has_contradicted_itself_ = true;
    if (pace_.has_just_begun_to_rest())
      announce(call, {.reason = fallback.reason + ", and following its ops does not pay"});
    context_.ledger.count_fallback_call();
    call.run_original();
    return {.untraceable = is_untraceable};
  }
  const follow::FollowedRun run = run_followed(
      call, {.sizes_vary = fallback.sizes_vary, .clock_reads = fallback.clock_reads}, [&] { call.run_original(); },
      habit != nullptr);
  pace_.note(run);
  if (habit != nullptr) habit->note(run.footprint, call.inputs());
  count_followed(call, run, fallback);
  return {.untraceable = is_untraceable};
}

/// A call that only showed the follower its ops counts as neither compiled nor a fallback, as a recorded one does.
void Engine::count_followed(Call& call, const follow::FollowedRun& run, const Fallback& fallback) {
  const bool is_untraceable = fallback.kind == Fallback::Kind::Untraceable;
  if (!run.failure.empty()) {
    count_fallback(call, {.reason = run.failure});
  } else if (run.plans_run > 0 || (!is_untraceable && run.unplanned == 0)) {
    context_.ledger.count_followed_call(fallback.reason);
  } else if (is_untraceable || !options().compile_on_call) {
    count_fallback(call, is_untraceable ? fallback : Fallback::for_lack_of_warm_up());
  }
}

follow::FollowedRun Engine::run_followed(Call& call, follow::Occasion occasion, c10::function_ref<void()> run,
                                         bool takes_footprint) {
  const auto check_for_interrupt = [&] { call.check_for_interrupt(); };
  occasion.planner = &segment_planner_;
  occasion.threads = threads_for(options());
  occasion.check_for_interrupt = check_for_interrupt;
  const std::span<const at::Tensor> inputs = occasion.is_recorded ? call.traced_inputs() : call.inputs();
  follow::FollowedRun followed = follow::Follower(occasion, inputs, takes_footprint).run(run);
  context_.ledger.note_aten_ops(followed.left_to_aten);
  return followed;
}

bool Engine::follow_code(c10::function_ref<void()> code, std::span<const at::Tensor> inputs, const std::string& reason,
                         follow::Pace& pace) {
  const ThreadLimit limit(options().threads);
  if (record::Interception::is_recording() || record::Interception::is_following() || pace.rests()) {
    code();
    return false;
  }
  const follow::Occasion occasion{.planner = &segment_planner_, .threads = threads_for(options())};
  const follow::FollowedRun run = follow::Follower(occasion, inputs, /*takes_footprint=*/false).run(code);
  pace.note(run);
  context_.ledger.note_aten_ops(run.left_to_aten);
  if (run.plans_run > 0) context_.ledger.count_followed_call(reason);
  return run.plans_run > 0;
}

/// The first run shows which results of a segment are used later, and the next can then compile it.
void Engine::warm_up_segments(Call& reached, Example example) {
  constexpr int kMostRuns = 3;
  const ThreadLimit limit(options().threads);
  for (int run = 0; run < kMostRuns; ++run) {
    if (runtime::dry_run(reached, context_.store, example).recorded.followed.unplanned == 0) return;
  }
}

void Engine::drop_contradicted(const Entry& fresh) {
  const ir::GuardedTrace& now = *fresh.trace.guarded;
  const auto is_contradicted = [&](const Entry& old) {
    const ir::GuardedTrace& then = *old.trace.guarded;
    return old.usage->habit && old.guards.grad_enabled == fresh.guards.grad_enabled &&
           ir::identical(then.signature, now.signature) && then.trace.inputs == now.trace.inputs &&
           !old.trace.says_the_same_as(fresh.trace) && !ir::part_at_value_guard(then.trace, now.trace);
  };
  if (std::ranges::none_of(context_.store.current()->entries,
                           [&](const EntryPtr& old) { return is_contradicted(*old); }))
    return;
  context_.store.remove(is_contradicted);
  has_contradicted_itself_ = true;
}

Habit::Departures Engine::take_departures(const std::vector<bool>& training) {
  Habit::Departures all{.model_changed = has_contradicted_itself_};
  const Store::VersionPtr version = context_.store.current();
  for (const EntryPtr& entry : version->entries) {
    if (!entry->usage->habit) continue;
    Habit::Departures own = entry->usage->habit->departures();
    all.model_changed |= own.model_changed;
    if (entry->trace.guarded->signature.training != training) continue;
    all.keeps_changing |= own.keeps_changing;
    std::ranges::move(own.examples, std::back_inserter(all.examples));
    entry->usage->habit->forget_examples();
  }
  return all;
}

bool Engine::bears_out_its_ranges(Call& call) {
  const Store::VersionPtr version = context_.store.current();
  const Entry* declared = DeclaredFor(call, *version).source;
  return declared == nullptr || RangeCheck(call, *declared, *version->weights).difference_from(dry_run(call)).empty();
}

std::string Engine::reason_for_no_trace() const {
  const Store::VersionPtr version = context_.store.current();
  for (const EntryPtr& entry : version->entries) {
    const std::vector<bool>& training = entry->trace.guarded->signature.training;
    if (entry->is_refused() && (training.empty() || !training.front())) return entry->fallback()->reason;
  }
  std::vector<std::string> reasons = context_.ledger.report().fallback_reasons;
  return reasons.empty() ? "" : reasons.back();
}

}  // namespace kiln::runtime
