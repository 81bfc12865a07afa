#include "runtime/engine/recorded_call.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>

#include "runtime/engine/random_reads.h"
#include "runtime/plan/holders.h"
#include "runtime/record/recorder.h"
#include "runtime/record/undo_log.h"
#include "runtime/sizes/formulas.h"
#include "runtime/sizes/specs.h"

namespace kiln::runtime {
namespace {

using record::Access;

bool wants_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

std::vector<bool> gradient_flags(std::span<const at::Tensor> tensors) {
  std::vector<bool> flags;
  for (const at::Tensor& tensor : tensors) flags.push_back(wants_gradient(tensor));
  return flags;
}

bool writes_what_needs_gradients(const record::Findings& found, std::span<const at::Tensor> inputs) {
  for (std::size_t i = 0; i < found.access.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : found.captures[i - inputs.size()];
    if (found.access[i] != Access::Read && wants_gradient(tensor)) return true;
  }
  return false;
}

/// Whether each output has memory of its own, so that one graph node can stand for the history of them all.
bool outputs_are_separate(const ir::Recording& recording, std::span<const at::Tensor> outputs) {
  std::map<ir::StorageId, ir::ValueId> owner;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const ir::ValueId output = recording.trace.outputs[i];
    const ir::StorageId storage = recording.values[output].storage;
    const bool is_callers = recording.storages[storage].anchor >= 0;
    if (is_callers ? outputs[i].requires_grad() : owner.try_emplace(storage, output).first->second != output)
      return false;
  }
  return true;
}

void note_writes(Guards& guards, const record::Findings& found, std::span<const at::Tensor> inputs) {
  if (std::ranges::all_of(found.access, [](Access access) { return access == Access::Read; })) return;
  guards.access = found.access;
  guards.overlaps = record::written_overlaps(inputs, found.captures, found.access);
}

std::shared_ptr<Gradients> gradients_of(const record::Findings& found, std::span<const at::Tensor> inputs,
                                        std::span<const at::Tensor> results) {
  std::vector<Derivation::Source> sources;
  for (const at::Tensor& input : inputs) sources.push_back({.needs_gradient = input.requires_grad()});
  for (const at::Tensor& capture : found.captures)
    sources.push_back({.needs_gradient = capture.requires_grad(), .is_capture = true});
  std::vector<Derivation::Output> outputs;
  outputs.reserve(results.size());
  const std::vector<std::size_t> firsts = first_positions(found.recording.trace.outputs);
  for (std::size_t i = 0; i < results.size(); ++i)
    outputs.push_back({.has_history = firsts[i] == i && wants_gradient(results[i])});
  return std::make_shared<Gradients>(std::make_shared<const Derivation>(found.recording, sources, outputs));
}

void choose_service(RecordedCall& recorded, const record::Findings& found, const Call& call) {
  Entry& entry = recorded.entry;
  entry.service = Planned{.is_random = recorded.is_random};
  if (!c10::GradMode::is_enabled() || found.recording.trains) return;
  const bool writes_history = writes_what_needs_gradients(found, call.inputs());
  if (!writes_history && std::ranges::none_of(recorded.outputs, wants_gradient)) return;
  if (found.differentiable && !writes_history && entry.guards.overlaps.empty() &&
      outputs_are_separate(found.recording, recorded.outputs)) {
    entry.planned()->gradients = gradients_of(found, call.inputs(), recorded.outputs);
  } else {
    entry.service = Fallback::for_gradients();
  }
}

/// Why a plan cannot do to autograd what a training step did, or nothing.
std::string refusal_of_step(const record::Findings& found, const GradientFields& fields,
                            std::span<const at::Tensor> inputs) {
  if (!found.has_spent_history)
    return "it goes backward, and keeps a graph or returns a result that can be differentiated";
  if (fields.has_hooks()) return "it goes backward, and a parameter has a hook";
  const auto has_older_history = [](const at::Tensor& capture) { return !capture.is_leaf(); };
  if (std::ranges::any_of(inputs, wants_gradient) || std::ranges::any_of(found.captures, has_older_history))
    return "it goes backward, and may reach an argument or an earlier result";
  return "";
}

std::vector<RecordedCall::Written> written_by(const Entry& entry, std::span<const at::Tensor> inputs) {
  std::vector<RecordedCall::Written> written;
  for (std::size_t i = 0; i < entry.guards.access.size(); ++i) {
    if (entry.guards.access[i] == Access::Read) continue;
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : entry.trace.captures[i - inputs.size()];
    written.push_back({i < inputs.size() ? std::optional(i) : std::nullopt, tensor, tensor});
  }
  return written;
}

void drop_history(std::vector<at::Tensor>& outputs) {
  const std::vector<std::size_t> firsts = first_positions(number_inputs(outputs));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = firsts[i] == i ? outputs[i].variable_data() : outputs[firsts[i]];
  }
}

/// Looks for effects of the original that its trace lacks. What it stored shows only once autograd has let go of its
/// temporaries.
void audit(RecordedCall& recorded, record::Recorder& recorder, record::Findings& found, const Call& call) {
  const Entry& entry = recorded.entry;
  const Planned* planned = entry.planned();
  if (entry.is_pure() && !entry.guards.host && !call.is_unguarded() && looks_like_inference(call))
    recorded.lost_history = planned->gradients;
  if (recorded.lost_history) drop_history(recorded.outputs);
  const bool history_alive = planned == nullptr || planned->step || planned->gradients != recorded.lost_history;
  recorder.audit(found, recorded.outputs, {history_alive, !entry.guards.host && !history_alive});
}

/// Moves what was found into the entry.
void adopt(Entry& entry, ir::GuardedTrace& guarded, record::Findings found) {
  const auto input_count = std::ssize(guarded.signature.inputs);
  for (const ir::InputOverlap& overlap : entry.guards.overlaps) {
    if (overlap.input < input_count) guarded.signature.overlaps.push_back(overlap);
  }
  guarded.trace = found.recording.trace;
  guarded.differentiable = found.differentiable;
  for (std::size_t i = 0; i < found.captures.size(); ++i) {
    entry.trace.add_capture(found.captures[i], found.rows[i]);
    if (entry.guards.grad_enabled) entry.guards.requires_grad.push_back(found.captures[i].requires_grad());
  }
  if (!found.refusal.empty()) entry.service = Fallback::untraceable(std::move(found.refusal));
  if (!entry.planned()) return;
  entry.planned()->runs = {integers_of(found.recording)};
  entry.planned()->arrangement = arrangement_of(found.recording);
  entry.planned()->recording = std::make_shared<const ir::Recording>(std::move(found.recording));
}

}  // namespace

bool looks_like_inference(const Call& call) {
  return call.training().empty() ? std::ranges::none_of(call.inputs(), wants_gradient) : !call.training().front();
}

RecordedCall record_call(Call& call, const Weights& weights, record::UndoLog* undo) {
  const auto guarded = std::make_shared<ir::GuardedTrace>(signature_of(call));
  guarded->trace.inputs = number_inputs(call.inputs());
  RecordedCall recorded{{BoundTrace(guarded), {.grad_enabled = c10::GradMode::is_enabled()}}};
  Entry& entry = recorded.entry;
  if (entry.guards.grad_enabled) entry.guards.requires_grad = gradient_flags(call.inputs());

  std::vector<at::Tensor> state(weights.size());
  std::ranges::transform(weights, state.begin(), &Weight::tensor);

  call.begin_trace(undo != nullptr);
  const bool is_step = undo == nullptr && call.is_training_step();
  const record::Level level = is_step ? record::Level::BelowAutograd : record::Level::AboveAutograd;
  record::Recorder recorder(call.traced_inputs(), {state, [&] { return call.location(); }, undo, level});
  const auto run = [&] {
    call.run_original();
    recorder.note_return();
  };
  recorder.run([&] {
    if (!call.follow_recorded_run) return run();
    // The plans of segments would otherwise take the weights for lent.
    const auto count_references = [&](const void* object) { return recorder.references_to(object); };
    const ThreadsReferences own(count_references);
    recorded.followed = call.follow_recorded_run(run);
  });
  HostFindings host = call.end_trace();
  std::vector<at::Tensor> with_gradients = is_step ? host.outputs : std::vector<at::Tensor>();
  const auto fields = is_step ? std::make_shared<GradientFields>(host.gradient_fields, with_gradients) : nullptr;
  record::Findings found = recorder.finish(is_step ? with_gradients : host.outputs);
  if (is_step && found.refusal.empty()) found.refusal = refusal_of_step(found, *fields, call.inputs());
  recorded.outputs = std::move(host.outputs);
  recorded.effect = std::move(host.effect);
  guarded->results = std::move(host.results);
  guarded->signature.distinct_inputs = std::move(host.distinct_inputs);
  entry.guards.host = std::move(host.guard);
  recorded.met_no_tensor = call.inputs().empty() && found.refusal.empty() && found.recording.values.empty();

  if (!call.is_replay() && found.refusal.empty() && host.refusal.empty() && reads_random_number(found.recording)) {
    found.refusal = kReadsRandomNumber;
  }
  const auto is_behind_input = [&](const at::Tensor& one) { return record::shares_storage(one, host.behind_inputs); };
  if (std::ranges::any_of(found.captures, is_behind_input)) found.refusal = "it uses the `_base` of an argument";
  const auto is_overwritten = [&](const at::Tensor& one) { return record::shares_storage(one, host.overwritten); };
  if (!found.refusal.empty() || is_step || std::ranges::any_of(found.captures, is_overwritten)) {
    if (!recorded.effect.empty()) host.refusal = std::exchange(recorded.effect, "");
  }
  if (!found.refusal.empty() || !host.refusal.empty()) {
    recorded.may_settle = host.refusal.empty() ? found.may_settle : host.may_settle;
    const bool host_knows_best = !host.refusal.empty() && (found.refusal.empty() || found.may_settle);
    entry.service = Fallback{Fallback::Kind::Untraceable, std::move(host_knows_best ? host.refusal : found.refusal),
                             std::move(host.clock_reads)};
    return recorded;
  }

  const bool same_with_gradients = !entry.guards.grad_enabled && host.ignores_grad_mode && !found.ran_custom_function;
  found.differentiable = (found.differentiable || same_with_gradients) && host.differentiable;
  recorded.is_random = std::ranges::any_of(found.recording.nodes, &ir::ObservedNode::random);
  note_writes(entry.guards, found, call.inputs());
  choose_service(recorded, found, call);
  if (is_step) {
    fields->find_among(found.captures);
    entry.planned()->step = fields;
  }
  if (!call.is_replay()) audit(recorded, recorder, found, call);

  recorded.may_settle = found.may_settle || host.may_settle;
  entry.is_saved = !call.is_replay() && !is_step && found.refusal.empty();
  adopt(entry, *guarded, std::move(found));
  call.note_captures(entry.trace.captures);
  recorded.written = written_by(entry, call.inputs());
  return recorded;
}

}  // namespace kiln::runtime
