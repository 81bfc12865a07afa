#include "runtime/engine/replay.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "compiler/ir/placement.h"
#include "runtime/engine/dry_run.h"
#include "runtime/engine/widen.h"
#include "runtime/plan/interpreter.h"
#include "runtime/record/autocast.h"
#include "runtime/sizes/specs.h"

namespace kiln::runtime {

void ReplayCall::run_original() {
  std::optional<record::WithoutAutocast> as_recorded;
  if (trace_->guarded->signature.autocast) as_recorded.emplace();
  auto outputs = interpret(trace_->guarded->trace, traced_inputs(), trace_->captures, [&] { check_for_interrupt(); });
  if (!outputs) throw GuardMissed();
  outputs_ = std::move(*outputs);
}

void ReplayCall::begin_trace(bool /*revocable*/) {
  if (!trace_->has_symbols() || !distinct_.empty()) return;
  // The plan is for all calls, so it must not learn that two inputs were one tensor.
  const std::vector<std::size_t> firsts = first_positions(number_inputs(inputs()));
  for (std::size_t i = 0; i < firsts.size(); ++i)
    distinct_.push_back(firsts[i] == i ? inputs()[i] : inputs()[i].alias());
}

RecordedCall ReplayCall::record(const Weights& weights, bool is_dry_run) {
  RecordedCall recorded = is_dry_run ? dry_replay(*this, weights) : record_call(*this, weights, nullptr);
  recorded.replacement = widen(recorded.entry, *trace_, inputs());
  return recorded;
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

}  // namespace kiln::runtime
