#include "runtime/engine/declared.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <unordered_map>

#include "compiler/ir/identical.h"
#include "runtime/engine/replay.h"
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

bool has_the_effects_of(const RecordedCall& replay, const RecordedCall& original) {
  const auto is_repeated = [&](const RecordedCall::Written& expected) {
    return std::ranges::any_of(replay.written, [&](const RecordedCall::Written& actual) {
      return actual.input == expected.input && (actual.input || actual.tensor.is_set_to(expected.tensor)) &&
             agree_but_for_rounding(actual.values, expected.values);
    });
  };
  return replay.is_random == original.is_random && replay.written.size() == original.written.size() &&
         std::ranges::all_of(original.written, is_repeated);
}

/// A file holds a copy of a global tensor, say, while the original reads the global itself.
bool reads_a_tensor_unknown_to(const BoundTrace& original, const BoundTrace& source) {
  for (std::size_t i = 0; i < original.captures.size(); ++i) {
    const at::Tensor& capture = original.captures[i];
    const bool is_literal = capture.storage().use_count() == 1 && capture.use_count() == 1;
    const auto shares_memory = [&](const at::Tensor& known) { return known.is_alias_of(capture); };
    if (original.rows[i] == BoundTrace::kConstant && !is_literal &&
        std::ranges::none_of(source.captures, shares_memory))
      return true;
  }
  return false;
}

}  // namespace

Entry declared_entry(Declaration declaration, const Call& example, const Entry& original, const Weights& weights) {
  auto guarded =
      std::make_shared<ir::GuardedTrace>(original.trace.guarded->signature, std::move(declaration.trace),
                                         original.trace.guarded->results, original.trace.guarded->differentiable);
  const RangeFit fit(guarded->trace, example.inputs());
  if (fit.kind != RangeFit::Kind::Within) {
    throw Error("The example does not fit the declared sizes: " + describe_misfit(*guarded, example.inputs()));
  }
  for (std::size_t i = 0; i < fit.symbols.size(); ++i) guarded->trace.symbols[i].example = fit.symbols[i];

  std::unordered_map<const c10::TensorImpl*, std::int32_t> rows;
  for (std::int32_t row = 0; row < std::ssize(weights); ++row)
    rows.emplace(weights[row].tensor.unsafeGetTensorImpl(), row);
  Entry entry{BoundTrace(guarded), {original.guards.host}, Replayable::Declared, /*is_saved=*/true};
  for (const ir::Capture& capture : guarded->trace.captures) {
    const at::Tensor& tensor = declaration.captures.at(capture.tensor);
    const auto row = rows.find(tensor.unsafeGetTensorImpl());
    entry.trace.add_capture(tensor, row == rows.end() ? BoundTrace::kConstant : row->second);
  }
  return entry;
}

DeclaredFor::DeclaredFor(Call& call, const Store::Version& version) {
  for (const EntryPtr& entry : version.entries) {
    if (!entry->is_replayable() || !entry->trace.has_symbols()) continue;
    if (!fits_but_for_shapes(entry->trace.guarded->signature, call)) continue;
    const RangeFit::Kind fit = RangeFit(entry->trace.guarded->trace, call.inputs()).kind;
    const bool is_current = entry->trace.captures_keep_their_layouts() &&
                            (!entry->guards.host || entry->guards.host->holds_for_the_model());
    if (fit == RangeFit::Kind::Within) (is_current ? source : outdated) = entry.get();
    if (fit == RangeFit::Kind::OutOfRange && is_current) out_of_range = entry.get();
  }
}

RangeCheck::RangeCheck(Call& call, const Entry& source, const Weights& weights) : source_(&source) {
  const std::vector<ir::InputSpec> specs = dense_specs(*source.trace.guarded, call.inputs());
  has_other_order_ = specs != wanted_specs(*source.trace.guarded, call.inputs());
  ran_on_copies_ = !has_strides(call.inputs(), specs);
  const std::vector<at::Tensor> inputs = restrided(call.inputs(), specs);
  ReplayCall replay(call, inputs, source.trace);
  try {
    replay_ = replay.record(weights, /*is_dry_run=*/true);
  } catch (const GuardMissed&) {
    error_ = "its trace takes another branch";
  } catch (const c10::Error& error) {
    error_ = std::string("its trace fails: ") + error.what_without_backtrace();
  } catch (const Error& error) {
    error_ = std::string("its trace fails: ") + error.what();
  }
}

std::string RangeCheck::difference_from(const RecordedCall& original) const {
  if (!error_.empty()) return error_;
  for (const Entry* entry : {&original.entry, &replay_.entry}) {
    if (entry->is_refused()) return entry->fallback()->reason;
  }
  if (replay_.outputs.size() != original.outputs.size() ||
      !ir::identical(source_->trace.guarded->results, original.entry.trace.guarded->results)) {
    return "its result holds other numbers or containers than its trace's";
  }
  if (reads_a_tensor_unknown_to(original.entry.trace, source_->trace))
    return "it reads a tensor that its trace does not";
  const c10::NoGradGuard no_grad;
  for (std::size_t i = 0; i < original.outputs.size(); ++i) {
    const at::Tensor& actual = replay_.outputs[i];
    const at::Tensor& expected = original.outputs[i];
    if (!has_shape(actual, spec_of(expected)) || !agree_but_for_rounding(actual, expected)) {
      return c10::str("its output ", i, " differs from its trace's");
    }
    // A recording lacks a `contiguous` that did nothing to its example.
    if (has_other_order_ && !lie_alike(spec_of(actual.clone()), spec_of(expected.clone())))
      return c10::str("its output ", i, " has other strides than its trace's");
  }
  return has_the_effects_of(replay_, original) ? "" : "its writes or random draws differ from its trace's";
}

std::optional<Entry> RangeCheck::confirmed_by(const RecordedCall& original) const {
  const Entry& truth = original.entry;
  std::optional<Entry> entry = replay_.replacement;
  if (!entry || !entry->serves_like(truth) || !difference_from(original).empty()) return std::nullopt;
  if (ran_on_copies_ && entry->planned() && !entry->planned()->takes_copies) return std::nullopt;
  // Without a guard, nothing but the ops tells whether a file's trace came from an original like this one.
  if (!source_->is(Replayable::Declared) && !source_->guards.host &&
      !replay_.entry.trace.says_the_same_as(truth.trace)) {
    return std::nullopt;
  }
  // A trace recorded without gradients does not show the model's own `no_grad` blocks.
  if (truth.planned() && truth.planned()->gradients && !source_->trace.guarded->differentiable &&
      !std::ranges::all_of(truth.trace.guarded->trace.nodes, &ir::TraceNode::grad_enabled)) {
    return std::nullopt;
  }
  entry->guards.host = truth.guards.host;
  entry->guards.confirmed_inputs = truth.trace.guarded->trace.inputs;
  return entry;
}

}  // namespace kiln::runtime
