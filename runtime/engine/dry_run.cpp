#include "runtime/engine/dry_run.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "compiler/ir/identical.h"
#include "runtime/record/generator_watch.h"
#include "runtime/record/undo_log.h"

namespace kiln::runtime {
namespace {

/// One recorded run, whose effects stand until they are taken back. Where it throws, they are.
struct RevocableRun {
  /// Writes to the `scratch` tensors stay.
  RevocableRun(Call& call, const Weights& weights, std::span<const at::Tensor> scratch = {})
      : undo(/*may_seed=*/!call.is_replay()) {
    for (const at::Tensor& tensor : scratch) undo.disregard(tensor);
    try {
      recorded = record_call(call, weights, &undo);
    } catch (...) {
      restore_arguments(call);
      take_back();
      throw;
    }
  }

  /// Gives the caller its arguments back as they were, and leaves copies of the results in `recorded`.
  void restore_arguments(Call& call) {
    for (at::Tensor& output : recorded.outputs) output = output.variable_data().clone();
    for (RecordedCall::Written& one : recorded.written) one.values = one.values.variable_data().clone();
    changes = call.begin_take_back();
    for (const at::Tensor& weight : changes.initialised) undo.spare(weight);
    undo.undo_writes_to(call.inputs());
    draws = undo.draw_count();
  }

  void take_back() {
    undo.undo_writes_to(undo.written());
    // New weights keep the numbers that they drew, which must not be drawn again.
    if (changes.initialised.empty()) undo.rewind_generators();
    changes.put_back();
  }

  [[nodiscard]] bool has_changes() const { return !undo.written().empty() || changes.kind != HostChanges::Kind::None; }

  /// The generator's state that `undo` keeps bears the recorder's mark, which this removes last.
  record::GeneratorWatch generator;
  record::UndoLog undo;
  RecordedCall recorded;
  HostChanges changes;
  std::int64_t draws = 0;
};

/// For each node, whether it is a value guard that depends on one of `sources`.
std::vector<bool> guards_on(const ir::Trace& trace, std::span<const ir::ValueId> sources) {
  std::vector<bool> depends(trace.value_count);
  for (const ir::ValueId source : sources) depends[source] = true;
  std::vector<bool> guards;
  for (const ir::TraceNode& node : trace.nodes) {
    bool reads_source = false;
    for (const ir::NamedArgument& argument : node.arguments) {
      ir::for_each_value(argument.value, [&](ir::ValueId id) { reads_source |= depends[id]; });
    }
    for (const ir::Argument& result : node.results) {
      ir::for_each_value(result, [&](ir::ValueId id) { depends[id] = reads_source; });
    }
    guards.push_back(reads_source && ir::is_value_guard(node));
  }
  return guards;
}

/// Whether other inputs may lead the model to change again what `first` changed, as they may a running maximum. Where
/// it only filled a cache, that takes a branch on both the inputs and the cache.
bool may_change_again(const RevocableRun& first, const BoundTrace& next) {
  const ir::Trace& trace = next.guarded->trace;
  std::vector<ir::ValueId> cached;
  for (std::size_t i = 0; i < next.captures.size(); ++i) {
    if (first.undo.has_allocated(next.captures[i])) cached.push_back(trace.captures[i].value);
  }
  const bool only_filled = first.undo.written().empty() && first.changes.kind == HostChanges::Kind::Fill;
  const std::vector<bool> on_inputs = guards_on(trace, trace.inputs);
  const std::vector<bool> on_state = only_filled ? guards_on(trace, cached) : on_inputs;
  return !std::ranges::equal(on_inputs, on_state, [](bool a, bool b) { return !(a && b); });
}

bool have_equal_outputs(const RecordedCall& first, const RecordedCall& next) {
  return std::ranges::equal(first.outputs, next.outputs, [](const at::Tensor& a, const at::Tensor& b) {
    if (a.dtype() != b.dtype() || a.sizes() != b.sizes()) return false;
    // A layer may compute its first result in another way than the later ones.
    return a.is_floating_point() ? a.to(c10::kDouble).allclose(b.to(c10::kDouble), 1e-3, 1e-4, /*equal_nan=*/true)
                                 : a.equal(b);
  });
}

/// Whether what `first` changed was done once and for all, given a later run that changed none of it.
bool was_initialisation(const RevocableRun& first, const RecordedCall& next, Example example, bool has_same_draws) {
  using enum HostChanges::Kind;
  if (!first.has_changes()) return true;
  const HostChanges::Kind kind = first.changes.kind;
  const bool wrote = !first.undo.written().empty();
  if (kind == Advance || (example == Example::MadeUp && (wrote || kind == Fill))) return false;
  if (may_change_again(first, next.entry.trace)) return false;
  // Weights that were drawn at random leave the two runs with different draws, and so nothing to compare.
  return (next.is_random && !has_same_draws) || have_equal_outputs(first.recorded, next);
}

/// The run after `first`, where that shows that the changes of `first` may stay.
std::optional<DryRun> settled_run(RevocableRun& first, Call& call, const Store& store, Example example) {
  // What a second run writes too, such as a count or running statistics, is no initialisation. That much is taken back
  // at once, and another run shows whether the rest stays done without it.
  bool has_same_draws = false;
  for (int run = 2; run <= 4 && (first.has_changes() || first.recorded.may_settle); ++run) {
    const Store::VersionPtr version = store.current();
    RevocableRun next(call, *version->weights);
    next.restore_arguments(call);
    const std::vector<at::Tensor> written = next.undo.written();
    next.take_back();
    if (next.recorded.entry.is_refused() || !next.recorded.effect.empty()) break;
    // State that the first run made and each run updates holds the example, and has no earlier values to go back to.
    if (std::ranges::any_of(written, [&](const at::Tensor& one) { return first.undo.has_allocated(one); })) break;
    if (std::ranges::any_of(first.undo.written(),
                            [&](const auto& one) { return record::shares_storage(one, written); })) {
      first.undo.undo_writes_to(written);
      continue;
    }
    if (first.draws <= next.draws && !std::exchange(has_same_draws, true)) {
      first.undo.rewind_generators();
      if (next.recorded.is_random && first.has_changes()) continue;
    }
    if (!was_initialisation(first, next.recorded, example, has_same_draws)) break;
    return DryRun{std::move(next.recorded), version};
  }
  return std::nullopt;
}

DryRun dry_run(Call& call, const Store& store, Example example, bool may_start_again) {
  const Store::VersionPtr version = store.current();
  RevocableRun first(call, *version->weights);
  first.restore_arguments(call);
  if (may_start_again && !first.changes.initialised.empty()) {
    first.take_back();
    return dry_run(call, store, example, false);
  }
  try {
    if (auto settled = settled_run(first, call, store, example)) return std::move(*settled);
  } catch (const Interrupted&) {
    first.take_back();
    throw;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the user asked for one run, and that one passed.
  }
  first.take_back();
  first.recorded.may_settle = false;
  return {std::move(first.recorded), version};
}

}  // namespace

DryRun dry_run(Call& call, const Store& store, Example example) { return dry_run(call, store, example, true); }

RecordedCall dry_replay(Call& call, const Weights& weights) {
  RevocableRun run(call, weights);
  run.restore_arguments(call);
  run.take_back();
  return std::move(run.recorded);
}

RecordedCall rehearsal(Call& call, const Weights& weights) {
  RevocableRun run(call, weights, call.inputs());
  run.recorded.outputs.clear();
  run.recorded.written.clear();
  run.restore_arguments(call);
  run.take_back();
  return std::move(run.recorded);
}

RecordedCall record_tentatively(Call& call, const Weights& weights) {
  return std::move(RevocableRun(call, weights).recorded);
}

}  // namespace kiln::runtime
