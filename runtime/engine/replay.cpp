#include "runtime/engine/replay.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <set>

#include "compiler/ir/placement.h"
#include "runtime/autograd/lazy_backward.h"
#include "runtime/engine/signature.h"
#include "runtime/plan/interpreter.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

/// A trace that was given one tensor twice reads it under one name, so it needs the same again.
bool has_repeats_of(const ir::Trace& trace, std::span<const at::Tensor> inputs) {
  return std::ranges::equal(inputs, first_positions(trace.inputs),
                            [&](const at::Tensor& input, std::size_t first) { return input.is_same(inputs[first]); });
}

/// The loaded entries that could serve `call`, whatever its strides. Those recorded in its grad mode come first.
std::vector<const Entry*> loaded_entries_for(Call& call, const Store::Version& version) {
  std::vector<const Entry*> fitting;
  for (const EntryPtr& entry : version.entries) {
    if (entry->service == Entry::Service::Loaded && fits_but_for_strides(*entry->guarded, call) &&
        has_repeats_of(entry->guarded->trace, call.inputs()) && entry->captures_keep_their_shapes()) {
      fitting.push_back(entry.get());
    }
  }
  std::ranges::stable_partition(
      fitting, [](const Entry* entry) { return entry->guarded->differentiable == c10::GradMode::is_enabled(); });
  return fitting;
}

std::string describe_stored(const Entry& loaded) {
  std::string line = describe(*loaded.guarded);
  const std::vector<ir::ValueId>& inputs = loaded.guarded->trace.inputs;
  if (std::set(inputs.begin(), inputs.end()).size() != inputs.size()) line += ", with one tensor passed twice";
  if (!loaded.guarded->signature.distinct_inputs.empty()) line += ", where arguments that it compares with `is` differ";
  if (!loaded.captures_keep_their_shapes()) line += ", for weights of another dtype or shape";
  return line;
}

[[noreturn]] void throw_mismatch(const std::string& name, Call& call, const Store::Version& version,
                                 std::string cause = "") {
  std::vector<std::string> stored;
  for (const EntryPtr& entry : version.entries) {
    if (entry->service != Entry::Service::Loaded) continue;
    if (cause.empty() && entry->has_symbols() && fits_but_for_shapes(entry->guarded->signature, call)) {
      cause = describe_misfit(*entry->guarded, call.inputs());
    }
    if (std::string line = describe_stored(*entry); std::ranges::find(stored, line) == stored.end()) {
      stored.push_back(std::move(line));
    }
  }
  if (stored.empty()) stored.emplace_back("nothing");
  std::string message = name + " was loaded without its original, and no stored trace fits this call";
  message += (cause.empty() ? "" : ": " + cause) + ".\n  given:  " + describe(signature_of(call));
  for (const std::string& line : stored) message += "\n  stored: " + line;
  throw InputMismatch(message + "\nLoad it with its original, or make a call like this one before saving it.");
}

std::vector<std::int64_t> versions_of(std::span<const at::Tensor> tensors) {
  std::vector<std::int64_t> versions;
  versions.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) versions.push_back(version_of(tensor));
  return versions;
}

Outcome serve_on_copies(const std::string& name, Call& call, const Store::Version& version,
                        const std::vector<const Entry*>& fitting, const ReplayHandlers& handlers) {
  for (const Entry* loaded : fitting) {
    const std::vector<at::Tensor> inputs = restrided(call.inputs(), wanted_specs(*loaded->guarded, call.inputs()));
    if (inputs.empty()) continue;
    const std::vector<std::int64_t> versions = versions_of(inputs);
    Replay adapted(call, inputs, *loaded);
    Outcome outcome = handlers.restart(adapted);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto is_view_of_copy = [&](const at::Tensor& output) { return output.is_alias_of(inputs[i]); };
      if (!inputs[i].is_same(call.inputs()[i]) &&
          (version_of(inputs[i]) != versions[i] || std::ranges::any_of(outcome.outputs, is_view_of_copy))) {
        throw_mismatch(name, call, version, "it writes to or returns an argument, whose strides must then match");
      }
    }
    return outcome;
  }
  throw_mismatch(name, call, version);
}

bool wants_gradients(const Call& call, const Entry& loaded) {
  return c10::GradMode::is_enabled() && (std::ranges::any_of(call.inputs(), &at::Tensor::requires_grad) ||
                                         std::ranges::any_of(loaded.captures, &at::Tensor::requires_grad));
}

/// A trace recorded without gradients does not show the model's own `no_grad` blocks or custom functions.
Outcome serve_without_gradients(const std::string& name, Call& call, const Entry& loaded,
                                const ReplayHandlers& handlers) {
  const std::string message =
      name +
      " was loaded without its original, and its trace for this call cannot give gradients: it was recorded without "
      "them, or it uses a custom autograd function or hook. Load it with its original, or make such a call with "
      "gradients enabled before saving it.";
  const std::vector<std::int64_t> versions = versions_of(call.inputs());
  Outcome outcome = [&] {
    const c10::AutoGradMode no_grad(false);
    return handlers.restart(call);
  }();
  std::vector<at::Tensor> sources(call.inputs().begin(), call.inputs().end());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].requires_grad() && version_of(sources[i]) != versions[i]) throw Error(message);
  }
  sources.insert(sources.end(), loaded.captures.begin(), loaded.captures.end());
  attach_failing_backward(message, sources, outcome.outputs);
  return outcome;
}

}  // namespace

void Replay::run_original() {
  auto outputs = interpret(loaded_->guarded->trace, traced_inputs(), loaded_->captures);
  if (!outputs) throw GuardMissed();
  outputs_ = std::move(*outputs);
}

void Replay::begin_trace(bool /*revocable*/) {
  if (!loaded_->has_symbols() || !distinct_.empty()) return;
  // The plan is for all calls, so it must not learn that two inputs were one tensor.
  const std::vector<std::size_t> firsts = first_positions(number_inputs(inputs()));
  for (std::size_t i = 0; i < firsts.size(); ++i)
    distinct_.push_back(firsts[i] == i ? inputs()[i] : inputs()[i].alias());
}

std::vector<at::Tensor> restrided(std::span<const at::Tensor> inputs, const std::vector<ir::InputSpec>& specs) {
  // The copies need a version counter, which tensors made in inference mode lack.
  const bool gradients = c10::GradMode::is_enabled();
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode as_called(gradients);

  const std::vector<std::size_t> firsts = first_positions(number_inputs(inputs));
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ir::InputSpec& spec = specs[i];
    const std::size_t first = firsts[i];
    if (inputs[i].strides() == spec.strides) {
      tensors.push_back(inputs[i]);
    } else if (first != i && tensors[first].strides() == spec.strides) {
      tensors.push_back(tensors[first]);
    } else if (ir::Placement::of({spec.sizes, spec.strides}).may_overlap_itself()) {
      return {};
    } else {
      tensors.push_back(inputs[i].new_empty_strided(spec.sizes, spec.strides).copy_(inputs[i]));
    }
  }
  return tensors;
}

Outcome serve_from_loaded(const std::string& name, Call& call, const Store::Version& version, ReplayHandlers handlers) {
  const std::vector<const Entry*> fitting = loaded_entries_for(call, version);
  bool any_has_strides = false;
  for (const Entry* loaded : fitting) {
    if (!has_strides(call.inputs(), wanted_specs(*loaded->guarded, call.inputs()))) continue;
    any_has_strides = true;
    if (!loaded->guarded->differentiable && wants_gradients(call, *loaded)) {
      return serve_without_gradients(name, call, *loaded, handlers);
    }
    Replay replay(call, call.inputs(), *loaded);
    try {
      Outcome outcome = handlers.serve(replay);
      return outcome.trace ? std::move(outcome) : replay.take_result();
    } catch (const GuardMissed&) {
      continue;
    }
  }
  if (any_has_strides) throw_mismatch(name, call, version, "its values steer the model to a side that was not saved");
  return serve_on_copies(name, call, version, fitting, handlers);
}

}  // namespace kiln::runtime
