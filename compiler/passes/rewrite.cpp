#include "compiler/passes/rewrite.h"

#include <algorithm>
#include <utility>

namespace kiln::passes {
namespace {

bool has_constant_sizes(const ir::Node& node) {
  const auto* view = node.as<ir::View>();
  const auto* scatter = node.as<ir::Scatter>();
  const auto* assemble = node.as<ir::Assemble>();
  const auto is_fixed = [](const ir::Gather::Axis& axis) {
    return axis.stride.is_constant() && axis.extent.is_constant();
  };
  return std::ranges::all_of(node.shape, &ir::Size::is_constant) && (view == nullptr || view->layout.is_constant()) &&
         (scatter == nullptr || (scatter->layout.is_constant() && std::ranges::all_of(scatter->axes, is_fixed))) &&
         (assemble == nullptr || std::ranges::all_of(assemble->pieces, &ir::Placement::is_constant));
}

}  // namespace

ir::Graph rewrite(const ir::Graph& graph, const Rewrite& replace) {
  ir::Graph result = graph.successor();
  std::vector<ir::NodeId> renamed(graph.size(), -1);
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    ir::Node node = graph[id];
    for (ir::NodeId& operand : node.operands) operand = renamed[operand];
    result.origin = node.origin;
    result.strip = node.strip;
    renamed[id] = replace(result, std::move(node), id);
  }
  result.strip = {};
  for (const ir::NodeId output : graph.outputs) result.outputs.push_back(renamed[output]);
  return result;
}

std::vector<bool> find_foldable(const ir::Graph& graph) {
  const std::vector<ir::NodeId> conditions = find_conditions(graph);
  std::vector<bool> foldable(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (const auto* source = node.as<ir::Source>()) {
      foldable[id] = source->foldable;
    } else {
      const bool impure =
          node.is<ir::Guard, ir::Update, ir::Carried>() || (node.is<ir::Aten>() && !node.as<ir::Aten>()->pure);
      foldable[id] = !impure && node.strip.number == 0 && conditions[id] < 0 && has_constant_sizes(node) &&
                     std::ranges::all_of(node.operands, [&](ir::NodeId operand) { return foldable[operand]; });
    }
  }
  return foldable;
}

}  // namespace kiln::passes
