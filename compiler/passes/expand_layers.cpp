#include <algorithm>
#include <ranges>

#include "compiler/passes/layers.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

/// For each node, the coarsest encoding among the last products with weights that lead to it. Attention follows that of
/// its queries, so that it stays exact where their layer does.
std::vector<ir::Encoding> find_projections(const ir::Graph& graph, const std::vector<ir::Encoding>& encodings) {
  std::vector<ir::Encoding> projections(graph.size(), ir::Encoding::None);
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    const bool asks_for_float32 = node.computes(ScalarOp::Cast) && is_half(graph[node.operands[0]].dtype);
    if (node.is<ir::MatMul, ir::Convolution>()) {
      projections[id] = encodings[node.operands[1]];
    } else if (!asks_for_float32) {
      for (const ir::NodeId operand : node.operands) projections[id] = std::max(projections[id], projections[operand]);
    }
  }
  return projections;
}

}  // namespace

ir::Graph expand_layers(ir::Graph graph, const Tuning& tuning) {
  const auto is_layer = [&](ir::NodeId id) {
    return graph[id].is<ir::Convolution, ir::FilterGradient, ir::Attention, ir::Recurrence>();
  };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), is_layer)) return graph;

  const std::vector<ir::Encoding> encodings = find_encodings(graph);
  const std::vector<ir::Encoding> projections = find_projections(graph, encodings);
  ir::Graph expanded = rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId id) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const ir::NodeId operand : node.operands) operands.emplace_back(result, operand);
    if (const auto* op = node.as<ir::Convolution>())
      return expand(*op, node.shape, operands, encodings[graph[id].operands[1]], tuning).id();
    if (const auto* op = node.as<ir::FilterGradient>()) return expand(*op, node.shape, operands, tuning).id();
    if (const auto* op = node.as<ir::Attention>())
      return expand(*op, node.shape, operands, projections[graph[id].operands[0]], tuning).id();
    if (const auto* op = node.as<ir::Recurrence>()) return expand(*op, node.shape, operands, tuning).id();
    return add_over_views(result, std::move(node));
  });
  store_outputs(expanded);
  return expanded;
}

}  // namespace kiln::passes
