#include "runtime/engine/tracing.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>

#include "runtime/engine/generalize.h"
#include "runtime/engine/random_reads.h"
#include "runtime/engine/signature.h"
#include "runtime/record/recorder.h"
#include "runtime/record/undo_log.h"

namespace kiln::runtime {
namespace {

using record::Access;

bool wants_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

std::vector<bool> gradient_flags(std::span<const at::Tensor> tensors) {
  std::vector<bool> flags;
  for (const at::Tensor& tensor : tensors) flags.push_back(wants_gradient(tensor));
  return flags;
}

bool needs_gradients(const record::Findings& recorded, std::span<const at::Tensor> inputs,
                     std::span<const at::Tensor> outputs) {
  if (!c10::GradMode::is_enabled()) return false;
  for (std::size_t i = 0; i < recorded.access.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : recorded.captures[i - inputs.size()];
    if (recorded.access[i] != Access::Read && wants_gradient(tensor)) return true;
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

Entry::Service service_for(const Entry& entry, const record::Findings& recorded, const Call& call,
                           std::span<const at::Tensor> outputs) {
  if (!needs_gradients(recorded, call.inputs(), outputs)) return Entry::Service::Plan;
  const bool can_wait = recorded.differentiable && !entry.has_effects() && outputs_are_separate(recorded.recording);
  return can_wait && looks_like_inference(call) ? Entry::Service::PlanWithLazyBackward : Entry::Service::Gradients;
}

void note_effects(Entry& entry, const record::Findings& recorded, std::span<const at::Tensor> inputs) {
  entry.is_random = std::ranges::any_of(recorded.recording.nodes, &ir::ObservedNode::random);
  if (std::ranges::all_of(recorded.access, [](Access access) { return access == Access::Read; })) return;
  entry.access = recorded.access;
  entry.overlaps = record::written_overlaps(inputs, recorded.captures, recorded.access);
}

std::vector<Tracing::Written> written_by(const Entry& entry, std::span<const at::Tensor> inputs) {
  std::vector<Tracing::Written> written;
  for (std::size_t i = 0; i < entry.access.size(); ++i) {
    if (entry.access[i] == Access::Read) continue;
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : entry.captures[i - inputs.size()];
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

/// Moves what was recorded into the entry.
void adopt(Entry& entry, ir::GuardedTrace& guarded, record::Findings recorded) {
  const auto input_count = std::ssize(guarded.signature.inputs);
  for (const ir::InputOverlap& overlap : entry.overlaps) {
    if (overlap.input < input_count) guarded.signature.overlaps.push_back(overlap);
  }
  guarded.trace = recorded.recording.trace;
  guarded.differentiable = recorded.differentiable;
  for (const at::Tensor& capture : recorded.captures) {
    entry.add_capture(capture);
    if (entry.grad_enabled) entry.requires_grad.push_back(capture.requires_grad());
  }
  entry.rows = std::move(recorded.rows);
  if (entry.is_planned()) entry.recording = std::make_shared<const ir::Recording>(std::move(recorded.recording));
}

}  // namespace

bool looks_like_inference(const Call& call) {
  return call.training().empty() ? std::ranges::none_of(call.inputs(), wants_gradient) : !call.training().front();
}

void refuse(Entry& entry, std::string reason) {
  entry.service = Entry::Service::Refused;
  entry.refusal = std::move(reason);
  entry.recording.reset();
}

Tracing trace_call(Call& call, const Store::Table& table, bool is_replay, record::UndoLog* undo) {
  Tracing tracing;
  Entry& entry = tracing.entry;
  const auto guarded = std::make_shared<ir::GuardedTrace>();
  guarded->signature = signature_of(call);
  guarded->trace.inputs = number_inputs(call.inputs());
  entry.guarded = guarded;
  entry.grad_enabled = c10::GradMode::is_enabled();
  if (entry.grad_enabled) entry.requires_grad = gradient_flags(call.inputs());

  std::vector<at::Tensor> state;
  state.reserve(table.size());
  for (const serialize::TableEntry& row : table) state.push_back(row.tensor);

  call.begin_trace(undo != nullptr);
  record::Recorder recorder(call.traced_inputs(), {state, [&] { return call.location(); }, undo});
  recorder.run([&] { call.run_original(); });
  TracedRun run = call.end_trace();
  record::Findings recorded = recorder.finish(run.outputs);
  tracing.outputs = std::move(run.outputs);
  guarded->results = std::move(run.results);
  guarded->signature.distinct_inputs = std::move(run.distinct_inputs);
  entry.guard = std::move(run.guard);
  tracing.met_no_tensor = call.inputs().empty() && recorded.refusal.empty() && recorded.recording.values.empty();

  if (!is_replay && recorded.refusal.empty() && run.refusal.empty() && reads_random_number(recorded.recording)) {
    recorded.refusal = kReadsRandomNumber;
  }
  const auto is_behind_input = [&](const at::Tensor& one) { return record::shares_storage(one, run.behind_inputs); };
  if (std::ranges::any_of(recorded.captures, is_behind_input)) recorded.refusal = "it uses the `_base` of an argument";
  if (!recorded.refusal.empty() || !run.refusal.empty()) {
    tracing.may_settle = run.refusal.empty() ? recorded.may_settle : run.may_settle;
    const bool host_knows_best = !run.refusal.empty() && (recorded.refusal.empty() || recorded.may_settle);
    refuse(entry, std::move(host_knows_best ? run.refusal : recorded.refusal));
    return tracing;
  }

  const bool same_with_gradients = !entry.grad_enabled && run.ignores_grad_mode && !recorded.ran_custom_function;
  recorded.differentiable = (recorded.differentiable || same_with_gradients) && run.differentiable;
  note_effects(entry, recorded, call.inputs());
  entry.output_requires_grad = gradient_flags(tracing.outputs);
  entry.service = service_for(entry, recorded, call, tracing.outputs);
  if (!is_replay) {
    // What the run stored shows only once autograd has let go of its temporaries.
    tracing.lost_history = !entry.guard && entry.service == Entry::Service::PlanWithLazyBackward;
    if (tracing.lost_history) drop_history(tracing.outputs);
    const bool history_alive = entry.service != Entry::Service::Plan && !tracing.lost_history;
    recorder.audit(recorded, tracing.outputs, {history_alive, !entry.guard && !history_alive});
  }

  std::string refusal = std::move(recorded.refusal);
  tracing.may_settle = recorded.may_settle;
  entry.is_saved = !is_replay && refusal.empty();
  adopt(entry, *guarded, std::move(recorded));
  call.note_captures(entry.captures);
  tracing.written = written_by(entry, call.inputs());
  if (!refusal.empty()) refuse(entry, std::move(refusal));
  if (const Entry* source = call.replayed()) tracing.general = generalize(entry, *source, call.inputs());
  return tracing;
}

}  // namespace kiln::runtime
