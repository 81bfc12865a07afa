#include "runtime/engine/widen.h"

#include <algorithm>
#include <unordered_map>

#include "runtime/plan/aten_call.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

/// The source's captures in the order in which the replay met them. Nothing where they are not the same tensors.
std::optional<std::vector<ir::Capture>> captures_as_met(const BoundTrace& replay, const BoundTrace& source) {
  std::unordered_map<const c10::TensorImpl*, ir::ValueId> values;
  for (std::size_t i = 0; i < source.captures.size(); ++i) {
    const ir::ValueId value = source.guarded->trace.captures[i].value;
    if (!values.emplace(source.captures[i].unsafeGetTensorImpl(), value).second) return std::nullopt;
  }
  std::vector<ir::Capture> captures;
  for (const at::Tensor& capture : replay.captures) {
    const auto found = values.find(capture.unsafeGetTensorImpl());
    if (found == values.end()) return std::nullopt;
    captures.push_back({found->second, static_cast<ir::TensorId>(captures.size())});
  }
  return captures;
}

bool leaves_inputs_alone(const Entry& replay) {
  const ir::Recording& recording = *replay.planned()->recording;
  const std::vector<ir::ValueId>& inputs = recording.trace.inputs;
  for (std::size_t i = 0; i < inputs.size() && !replay.guards.access.empty(); ++i) {
    if (replay.guards.access[i] != record::Access::Read) return false;
  }
  return std::ranges::none_of(recording.trace.outputs, [&](ir::ValueId output) {
    return std::ranges::find(inputs, recording.storages[recording.values[output].storage].anchor) != inputs.end();
  });
}

}  // namespace

std::optional<Entry> widen(const Entry& replay, const BoundTrace& source, std::span<const at::Tensor> inputs) {
  if (!source.has_symbols() || replay.is_refused() || !replay.guards.overlaps.empty()) return std::nullopt;
  auto captures = captures_as_met(replay.trace, source);
  if (!captures) return std::nullopt;

  auto guarded = std::make_shared<ir::GuardedTrace>(*source.guarded);
  guarded->trace.captures = std::move(*captures);
  for (ir::TraceNode& node : guarded->trace.nodes) node = with_defaults(node);

  Entry entry = replay;
  entry.trace.guarded = guarded;
  if (Planned* planned = entry.planned()) {
    const RangeFit fit(guarded->trace, inputs);
    planned->symbols.assign(fit.symbols.begin(), fit.symbols.end());
    planned->takes_copies = leaves_inputs_alone(replay);
  }
  return entry;
}

}  // namespace kiln::runtime
