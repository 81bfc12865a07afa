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

bool needs_gradients(const record::Findings& found, std::span<const at::Tensor> inputs,
                     std::span<const at::Tensor> outputs) {
  if (!c10::GradMode::is_enabled()) return false;
  for (std::size_t i = 0; i < found.access.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : found.captures[i - inputs.size()];
    if (found.access[i] != Access::Read && wants_gradient(tensor)) return true;
  }
  return std::ranges::any_of(outputs, wants_gradient);
}

/// Whether each output has memory of its own, so that one graph node can stand for the history of them all.
bool outputs_are_separate(const ir::Recording& recording) {
  std::map<ir::StorageId, ir::ValueId> owner;
  return std::ranges::all_of(recording.trace.outputs, [&](ir::ValueId output) {
    const ir::StorageId storage = recording.values[output].storage;
    return recording.storages[storage].anchor < 0 && owner.try_emplace(storage, output).first->second == output;
  });
}

void note_writes(Guards& guards, const record::Findings& found, std::span<const at::Tensor> inputs) {
  if (std::ranges::all_of(found.access, [](Access access) { return access == Access::Read; })) return;
  guards.access = found.access;
  guards.overlaps = record::written_overlaps(inputs, found.captures, found.access);
}

/// Autograd must see each op of a training step, so that goes to the source. Inference may get its backward lazily.
void choose_service(RecordedCall& recorded, const record::Findings& found, const Call& call) {
  Entry& entry = recorded.entry;
  entry.service = Planned{.is_random = recorded.is_random};
  if (!needs_gradients(found, call.inputs(), recorded.outputs)) return;
  if (found.differentiable && entry.is_pure() && outputs_are_separate(found.recording) && looks_like_inference(call)) {
    entry.planned()->lazy_backward = gradient_flags(recorded.outputs);
  } else {
    entry.service = Fallback::for_gradients();
  }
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
void audit(RecordedCall& recorded, record::Recorder& recorder, record::Findings& found) {
  const Entry& entry = recorded.entry;
  if (entry.planned() && !entry.guards.host) recorded.lost_history = entry.planned()->lazy_backward;
  if (!recorded.lost_history.empty()) drop_history(recorded.outputs);
  const bool history_alive = !entry.planned() || entry.planned()->lazy_backward != recorded.lost_history;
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
  record::Recorder recorder(call.traced_inputs(), {state, [&] { return call.location(); }, undo});
  const auto run = [&] { call.run_original(); };
  recorder.run([&] {
    if (!call.follow_recorded_run) return run();
    // The plans of segments would otherwise take the weights for lent.
    const auto count_references = [&](const void* object) { return recorder.references_to(object); };
    const ThreadsReferences own(count_references);
    recorded.followed = call.follow_recorded_run(run);
  });
  HostFindings host = call.end_trace();
  record::Findings found = recorder.finish(host.outputs);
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
  if (!found.refusal.empty() || std::ranges::any_of(found.captures, is_overwritten)) {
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
  if (!call.is_replay()) audit(recorded, recorder, found);

  recorded.may_settle = found.may_settle || host.may_settle;
  entry.is_saved = !call.is_replay() && found.refusal.empty();
  adopt(entry, *guarded, std::move(found));
  call.note_captures(entry.trace.captures);
  recorded.written = written_by(entry, call.inputs());
  return recorded;
}

}  // namespace kiln::runtime
