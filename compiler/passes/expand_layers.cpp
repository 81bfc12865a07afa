#include <algorithm>
#include <ranges>

#include "compiler/passes/layers.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {

ir::Graph expand_layers(ir::Graph graph, const Tuning& tuning) {
  const auto is_layer = [&](ir::NodeId id) { return graph[id].is<ir::Convolution, ir::Attention, ir::Recurrence>(); };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), is_layer)) return graph;

  const std::vector<ir::Encoding> encodings = find_encodings(graph);
  ir::Graph expanded = rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId id) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const ir::NodeId operand : node.operands) operands.emplace_back(result, operand);
    if (const auto* op = node.as<ir::Convolution>())
      return expand(*op, node.shape, operands, encodings[graph[id].operands[1]], tuning).id();
    if (const auto* op = node.as<ir::Attention>()) return expand(*op, node.shape, operands, tuning).id();
    if (const auto* op = node.as<ir::Recurrence>()) return expand(*op, node.shape, operands, tuning).id();
    return add_over_views(result, std::move(node));
  });
  store_outputs(expanded);
  return expanded;
}

}  // namespace kiln::passes
