#include "runtime/engine/dry_run.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>

#include "compiler/ir/identical.h"
#include "runtime/record/generator_watch.h"
#include "runtime/record/undo_log.h"

namespace kiln::runtime {
namespace {

/// One recorded run, whose effects stand until they are taken back. Where it throws, they are.
struct RevocableRun {
  RevocableRun(Call& call, const Weights& weights) : undo(/*may_seed=*/!call.is_replay()) {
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

/// Whether a value guard depends on an input, so that other inputs may lead the model to change its state again.
bool is_steered_by_inputs(const ir::Trace& trace) {
  std::vector<bool> from_inputs(trace.value_count);
  for (const ir::ValueId input : trace.inputs) from_inputs[input] = true;
  return std::ranges::any_of(trace.nodes, [&](const ir::TraceNode& node) {
    bool reads_inputs = false;
    for (const ir::NamedArgument& argument : node.arguments) {
      ir::for_each_value(argument.value, [&](ir::ValueId id) { reads_inputs |= from_inputs[id]; });
    }
    for (const ir::Argument& result : node.results) {
      ir::for_each_value(result, [&](ir::ValueId id) { from_inputs[id] = reads_inputs; });
    }
    return reads_inputs && ir::is_value_guard(node);
  });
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
bool was_initialisation(const RevocableRun& first, const RecordedCall& next, Example example) {
  using enum HostChanges::Kind;
  if (!first.has_changes()) return true;
  const HostChanges::Kind kind = first.changes.kind;
  const bool wrote = !first.undo.written().empty();
  if (kind == Advance || (example == Example::MadeUp && (wrote || kind == Fill))) return false;
  if ((wrote || kind == Rebuild) && is_steered_by_inputs(next.entry.trace.guarded->trace)) return false;
  return next.is_random || have_equal_outputs(first.recorded, next);
}

/// The run after `first`, where that shows that the changes of `first` may stay.
std::optional<DryRun> settled_run(RevocableRun& first, Call& call, const Store& store, Example example) {
  // What a second run writes too, such as a count or running statistics, is no initialisation. That much is taken back
  // at once, and a third run shows whether the rest stays done without it.
  for (int run = 2; run <= 3 && (first.has_changes() || first.recorded.may_settle); ++run) {
    const Store::VersionPtr version = store.current();
    RevocableRun next(call, *version->weights);
    next.restore_arguments(call);
    const std::vector<at::Tensor> written = next.undo.written();
    next.take_back();
    if (next.recorded.entry.is_refused()) break;
    if (std::ranges::any_of(first.undo.written(),
                            [&](const auto& one) { return record::shares_storage(one, written); })) {
      first.undo.undo_writes_to(written);
      continue;
    }
    if (!was_initialisation(first, next.recorded, example)) break;
    if (first.draws <= next.draws) first.undo.rewind_generators();
    return DryRun{std::move(next.recorded), version};
  }
  return std::nullopt;
}

}  // namespace

DryRun dry_run(Call& call, const Store& store, Example example) {
  const Store::VersionPtr version = store.current();
  RevocableRun first(call, *version->weights);
  first.restore_arguments(call);
  if (!first.changes.initialised.empty()) {
    first.take_back();
    return dry_run(call, store, example);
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

RecordedCall dry_replay(Call& call, const Weights& weights) {
  RevocableRun run(call, weights);
  run.restore_arguments(call);
  run.take_back();
  return std::move(run.recorded);
}

RecordedCall record_tentatively(Call& call, const Weights& weights) {
  return std::move(RevocableRun(call, weights).recorded);
}

}  // namespace kiln::runtime
