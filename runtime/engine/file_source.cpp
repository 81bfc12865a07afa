#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <set>

#include "runtime/autograd/history.h"
#include "runtime/engine/declared.h"
#include "runtime/engine/replay.h"
#include "runtime/engine/source.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/autocast.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

/// A trace that was given one tensor twice reads it under one name, so it needs the same again.
bool has_repeats_of(const ir::Trace& trace, std::span<const at::Tensor> inputs) {
  return std::ranges::equal(inputs, first_positions(trace.inputs),
                            [&](const at::Tensor& input, std::size_t first) { return input.is_same(inputs[first]); });
}

/// The loaded traces that could serve `call`, whatever its strides. Those recorded in its grad mode come first.
std::vector<const BoundTrace*> loaded_traces_for(Call& call, const Store::Version& version) {
  std::vector<const BoundTrace*> fitting;
  for (const EntryPtr& entry : version.entries) {
    if (entry->is_replayable() && fits_but_for_strides(*entry->trace.guarded, call) &&
        has_repeats_of(entry->trace.guarded->trace, call.inputs()) && entry->trace.captures_keep_their_shapes()) {
      fitting.push_back(&entry->trace);
    }
  }
  if (fitting.empty() && record::is_autocasting()) {
    // Any other trace can be replayed under it, op by op.
    const record::WithoutAutocast plain;
    return loaded_traces_for(call, version);
  }
  std::ranges::stable_partition(
      fitting, [](const BoundTrace* one) { return one->guarded->differentiable == c10::GradMode::is_enabled(); });
  return fitting;
}

std::string describe_stored(const BoundTrace& loaded) {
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
    if (!entry->is_replayable()) continue;
    if (cause.empty() && entry->trace.has_symbols() && fits_but_for_shapes(entry->trace.guarded->signature, call)) {
      cause = describe_misfit(*entry->trace.guarded, call.inputs());
    }
    if (std::string line = describe_stored(entry->trace); std::ranges::find(stored, line) == stored.end()) {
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
                        const std::vector<const BoundTrace*>& fitting, Source::Serve restart) {
  for (const BoundTrace* loaded : fitting) {
    const std::vector<at::Tensor> inputs = restrided(call.inputs(), wanted_specs(*loaded->guarded, call.inputs()));
    if (inputs.empty()) continue;
    const std::vector<std::int64_t> versions = versions_of(inputs);
    ReplayCall adapted(call, inputs, *loaded);
    Outcome outcome = restart(adapted);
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

bool wants_gradients(const Call& call, const BoundTrace& loaded) {
  return c10::GradMode::is_enabled() && (std::ranges::any_of(call.inputs(), &at::Tensor::requires_grad) ||
                                         std::ranges::any_of(loaded.captures, &at::Tensor::requires_grad));
}

/// A trace recorded without gradients does not show the model's own `no_grad` blocks or custom functions.
Outcome serve_without_gradients(const std::string& name, Call& call, const BoundTrace& loaded, Source::Serve restart) {
  const std::string message =
      name +
      " was loaded without its original, and its trace for this call cannot give gradients: it was recorded without "
      "them, or it uses a custom autograd function or hook. Load it with its original, or make such a call with "
      "gradients enabled before saving it.";
  const std::vector<std::int64_t> versions = versions_of(call.inputs());
  Outcome outcome = [&] {
    const c10::AutoGradMode no_grad(false);
    return restart(call);
  }();
  std::vector<at::Tensor> sources(call.inputs().begin(), call.inputs().end());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].requires_grad() && version_of(sources[i]) != versions[i]) throw Error(message);
  }
  sources.insert(sources.end(), loaded.captures.begin(), loaded.captures.end());
  attach_failing_backward(message, sources, outcome.outputs);
  return outcome;
}

class FileSource final : public Source {
 public:
  explicit FileSource(Context& context) : context_(&context) {}

  Outcome reach(Call& call, const Store::Version& version, Serve serve, Serve restart) override {
    const std::string& name = context_->name;
    const std::vector<const BoundTrace*> fitting = loaded_traces_for(call, version);
    bool any_has_strides = false;
    for (const BoundTrace* loaded : fitting) {
      if (!has_strides(call.inputs(), wanted_specs(*loaded->guarded, call.inputs()))) continue;
      any_has_strides = true;
      if (!loaded->guarded->differentiable && wants_gradients(call, *loaded)) {
        return serve_without_gradients(name, call, *loaded, restart);
      }
      ReplayCall replay(call, call.inputs(), *loaded);
      try {
        Outcome outcome = serve(replay);
        return outcome.trace ? std::move(outcome) : replay.take_result();
      } catch (const GuardMissed&) {
        continue;
      }
    }
    if (any_has_strides) throw_mismatch(name, call, version, "its values steer the model to a side that was not saved");
    return serve_on_copies(name, call, version, fitting, restart);
  }

  Outcome run(Call& reached, c10::function_ref<Outcome()> count) override {
    // A replay whose guard misses is not counted.
    reached.run_original();
    return count();
  }

  RecordedCall record(Call& reached, const Store::Version& version) override {
    return dynamic_cast<ReplayCall&>(reached).record(*version.weights, /*is_dry_run=*/false);
  }

  DryRun dry_run(Call& reached, Example /*example*/) override {
    const Store::VersionPtr version = context_->store.current();
    return {dynamic_cast<ReplayCall&>(reached).record(*version->weights, /*is_dry_run=*/true), version};
  }

  std::optional<Fallback> reason_not_to_trace(Call& call, const Candidates& /*candidates*/,
                                              const Store::Version& version) override {
    if (!context_->options.compile_on_call) return Fallback::for_lack_of_warm_up();
    const auto has_autocast = [](const BoundTrace* one) { return one->guarded->signature.autocast.has_value(); };
    if (record::is_autocasting() && std::ranges::none_of(loaded_traces_for(call, version), has_autocast))
      return Fallback{.reason = "it is called under autocast, and was not saved so"};
    // A file has only so many signatures, but a range may need a plan for each of its sizes.
    if (always_compiles(context_->options) || !DeclaredFor(call, version).source || context_->budget.admits(call, {}))
      return {};
    return Fallback::for_changing_signatures();
  }

  std::string note(const Fallback& fallback) override {
    if (!context_->ledger.add_reason(fallback.reason) || fallback.is_expected()) return {};
    return "kiln runs " + context_->name + " op by op, because " + fallback.reason + ".";
  }

 private:
  Context* context_;
};

}  // namespace

std::unique_ptr<Source> make_file_source(Context& context) { return std::make_unique<FileSource>(context); }

}  // namespace kiln::runtime
