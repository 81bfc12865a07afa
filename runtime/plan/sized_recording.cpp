#include "runtime/plan/sized_recording.h"

#include <algorithm>
#include <functional>

#include "compiler/ir/internal_error.h"
#include "compiler/ir/open_sizes.h"

namespace kiln::runtime {
namespace {

bool has_expression(const ir::Argument& argument) {
  const auto* list = std::get_if<ir::Argument::List>(&argument.value);
  return list != nullptr ? std::ranges::any_of(*list, has_expression)
                         : std::holds_alternative<ir::Expression>(argument.value);
}

}  // namespace

AtenCalls resolve_fixed_calls(const compiler::Compilation& compiled) {
  AtenCalls calls;
  for (const lower::Step& any : compiled.main.program.steps) {
    const auto* step = std::get_if<lower::AtenStep>(&any);
    if (step == nullptr) continue;
    const ir::TraceNode& node = compiled.general.trace.nodes[step->node];
    if (std::ranges::none_of(node.arguments, has_expression, &ir::NamedArgument::value))
      calls.try_emplace(step->node, node, /*has_parameters=*/true);
  }
  return calls;
}

ir::ObservedValue SizedRecording::value(ir::ValueId id) const {
  ir::ObservedValue value = general_.values[id];
  if (sizes_ == nullptr) return value;
  const ir::Placement& placement = geometry_->values[id];
  std::ranges::transform(placement.sizes, value.layout.sizes.begin(), std::ref(*sizes_));
  std::ranges::transform(placement.strides, value.layout.strides.begin(), std::ref(*sizes_));
  value.layout.offset = (*sizes_)(placement.offset);
  return value;
}

std::int64_t SizedRecording::bytes(ir::StorageId id) const {
  return sizes_ == nullptr ? general_.storages[id].bytes : (*sizes_)(geometry_->storage_bytes[id]);
}

AtenCall SizedRecording::call(std::int32_t node) const {
  if (sizes_ == nullptr) return AtenCall(trace().nodes[node], /*has_parameters=*/true);
  if (const auto fixed = fixed_calls_->find(node); fixed != fixed_calls_->end()) return fixed->second;
  const std::optional<ir::TraceNode> concrete = ir::specialize(trace().nodes[node], symbols_);
  if (!concrete) throw ir::InternalError("an argument overflows at these sizes");
  return AtenCall(*concrete, /*has_parameters=*/true);
}

}  // namespace kiln::runtime
