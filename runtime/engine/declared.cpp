#include "runtime/engine/declared.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <unordered_map>

#include "compiler/ir/identical.h"
#include "runtime/engine/dry_run.h"
#include "runtime/engine/fallback.h"
#include "runtime/engine/replay.h"
#include "runtime/engine/signature.h"
#include "runtime/record/recorder.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

/// The two runs may take different paths through ATen, as attention does with a mask that hides nothing and without.
bool agree_but_for_rounding(const at::Tensor& actual, const at::Tensor& expected) {
  if (expected.numel() == 0 || !(expected.is_floating_point() || expected.is_complex())) return actual.equal(expected);
  const c10::ScalarType wide = expected.is_complex() ? c10::kComplexDouble : c10::kDouble;
  const std::size_t bytes = c10::elementSize(c10::toRealValueType(expected.scalar_type()));
  const double tolerance = bytes >= 8 ? 1e-9 : bytes == 4 ? 1e-4 : 3e-2;
  const at::Tensor reference = expected.to(wide);
  // A few huge numbers, such as a mask's, must not excuse the rest; nor must many zeros forbid all rounding.
  const at::Tensor magnitudes = reference.abs().nan_to_num(0, 0, 0);
  const double median = magnitudes.median().item<double>();
  const double scale = median > 0 ? median : magnitudes.mean().item<double>();
  return actual.to(wide).allclose(reference, tolerance, tolerance * scale, /*equal_nan=*/true);
}

bool has_the_effects_of(const Tracing& replay, const Tracing& original) {
  const auto is_repeated = [&](const Tracing::Written& expected) {
    return std::ranges::any_of(replay.written, [&](const Tracing::Written& actual) {
      return actual.input == expected.input && (actual.input || actual.tensor.is_set_to(expected.tensor)) &&
             agree_but_for_rounding(actual.values, expected.values);
    });
  };
  return replay.entry.is_random == original.entry.is_random && replay.written.size() == original.written.size() &&
         std::ranges::all_of(original.written, is_repeated);
}

/// A file holds a copy of a global tensor, say, while the original reads the global itself.
bool reads_a_tensor_unknown_to(const Entry& original, const Entry& source) {
  for (std::size_t i = 0; i < original.captures.size(); ++i) {
    const at::Tensor& capture = original.captures[i];
    const bool is_literal = capture.storage().use_count() == 1 && capture.use_count() == 1;
    const auto shares_memory = [&](const at::Tensor& known) { return known.is_alias_of(capture); };
    if (original.rows[i] < 0 && !is_literal && std::ranges::none_of(source.captures, shares_memory)) return true;
  }
  return false;
}

Entry declared_entry(Declaration declaration, const Call& example, const Entry& original, const Store::Table& table) {
  auto guarded = std::make_shared<ir::GuardedTrace>(original.guarded->signature, std::move(declaration.trace),
                                                    original.guarded->results, original.guarded->differentiable);
  const RangeFit fit(guarded->trace, example.inputs());
  if (fit.kind != RangeFit::Kind::Within) {
    throw Error("The example does not fit the declared sizes: " + describe_misfit(*guarded, example.inputs()));
  }
  for (std::size_t i = 0; i < fit.symbols.size(); ++i) guarded->trace.symbols[i].example = fit.symbols[i];

  std::unordered_map<const c10::TensorImpl*, std::int32_t> rows;
  for (std::int32_t row = 0; row < std::ssize(table); ++row) rows.emplace(table[row].tensor.unsafeGetTensorImpl(), row);
  Entry entry{.service = Entry::Service::Loaded, .guarded = guarded, .is_saved = true, .is_pinned = true};
  entry.guard = original.guard;
  for (const ir::Capture& capture : guarded->trace.captures) {
    const at::Tensor& tensor = declaration.captures.at(capture.tensor);
    const auto row = rows.find(tensor.unsafeGetTensorImpl());
    entry.add_capture(tensor);
    entry.rows.push_back(row == rows.end() ? -1 : row->second);
  }
  return entry;
}

}  // namespace

Tracing rehearse_original(const std::string& name, Call& call, const Store& store) {
  const auto refusal = [&](const std::string& reason) {
    return NotTraceable(name + " cannot have dynamic sizes, because " + reason + ".");
  };
  if (record::Recorder::is_recording()) throw refusal("they are declared while a compiled model is traced");
  if (const auto obstacle = obstacle_to(call)) throw refusal(obstacle->reason);
  Tracing tracing = dry_run(call, store, Example::Given).tracing;
  if (!tracing.entry.is_planned()) throw refusal(fallback_of(tracing.entry).reason);
  return tracing;
}

Trial try_declaration(const std::string& name, Call& call, Declaration declaration, const Store& store) {
  const Tracing original = rehearse_original(name, call, store);
  Trial trial{.table = store.current()->table};
  trial.entry = declared_entry(std::move(declaration), call, original.entry, *trial.table);
  trial.difference = Rehearsal(call, trial.entry, *trial.table).difference_from(original);
  return trial;
}

DeclaredFor::DeclaredFor(Call& call, const Store::Version& version) {
  for (const EntryPtr& entry : version.entries) {
    if (entry->service != Entry::Service::Loaded || !entry->has_symbols()) continue;
    if (!fits_but_for_shapes(entry->guarded->signature, call)) continue;
    const RangeFit::Kind fit = RangeFit(entry->guarded->trace, call.inputs()).kind;
    const bool is_current = std::ranges::equal(entry->captures, entry->capture_specs, has_shape_and_strides) &&
                            (!entry->guard || entry->guard->holds_for_the_model());
    if (fit == RangeFit::Kind::Within) (is_current ? source : outdated) = entry.get();
    if (fit == RangeFit::Kind::OutOfRange && is_current) out_of_range = entry.get();
  }
}

Rehearsal::Rehearsal(Call& call, const Entry& source, const Store::Table& table) : source_(&source) {
  const std::vector<ir::InputSpec> specs = wanted_specs(*source.guarded, call.inputs());
  ran_on_copies_ = !has_strides(call.inputs(), specs);
  const std::vector<at::Tensor> inputs = restrided(call.inputs(), specs);
  Replay replay(call, inputs, source);
  try {
    replay_ = dry_replay(replay, table);
  } catch (const GuardMissed&) {
    error_ = "its trace takes another branch";
  } catch (const c10::Error& error) {
    error_ = std::string("its trace fails: ") + error.what_without_backtrace();
  } catch (const Error& error) {
    error_ = std::string("its trace fails: ") + error.what();
  }
}

std::string Rehearsal::difference_from(const Tracing& original) const {
  if (!error_.empty()) return error_;
  for (const Entry* entry : {&original.entry, &replay_.entry}) {
    if (entry->service == Entry::Service::Refused) return entry->refusal;
  }
  if (replay_.outputs.size() != original.outputs.size() ||
      !ir::identical(source_->guarded->results, original.entry.guarded->results)) {
    return "its result holds other numbers or containers than its trace's";
  }
  if (reads_a_tensor_unknown_to(original.entry, *source_)) return "it reads a tensor that its trace does not";
  const c10::NoGradGuard no_grad;
  for (std::size_t i = 0; i < original.outputs.size(); ++i) {
    const at::Tensor& actual = replay_.outputs[i];
    const at::Tensor& expected = original.outputs[i];
    if (!has_shape(actual, spec_of(expected)) || !agree_but_for_rounding(actual, expected)) {
      return c10::str("its output ", i, " differs from its trace's");
    }
  }
  return has_the_effects_of(replay_, original) ? "" : "its writes or random draws differ from its trace's";
}

std::optional<Entry> Rehearsal::confirmed_by(const Tracing& original) const {
  const Entry& truth = original.entry;
  if (!replay_.general || replay_.general->service != truth.service || !difference_from(original).empty()) {
    return std::nullopt;
  }
  if (ran_on_copies_ && truth.is_planned() && !replay_.general->takes_copies) return std::nullopt;
  // Without a guard, nothing but the ops tells whether a file's trace came from an original like this one.
  if (!source_->is_pinned && !source_->guard && !replay_.entry.has_trace_of(truth)) return std::nullopt;
  // A trace recorded without gradients does not show the model's own `no_grad` blocks.
  if (truth.service == Entry::Service::PlanWithLazyBackward && !source_->guarded->differentiable &&
      !std::ranges::all_of(truth.guarded->trace.nodes, &ir::TraceNode::grad_enabled)) {
    return std::nullopt;
  }
  Entry entry = *replay_.general;
  entry.guard = truth.guard;
  entry.confirmed_inputs = truth.guarded->trace.inputs;
  return entry;
}

}  // namespace kiln::runtime
