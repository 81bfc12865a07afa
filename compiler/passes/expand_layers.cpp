#include <algorithm>
#include <ranges>

#include "compiler/passes/layers.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {

ir::Graph expand_layers(ir::Graph graph, const Tuning& tuning) {
  const auto is_layer = [&](ir::NodeId id) { return graph[id].is<ir::Convolution, ir::Attention, ir::Recurrence>(); };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), is_layer)) return graph;

  ir::Graph expanded = rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const ir::NodeId operand : node.operands) operands.emplace_back(result, operand);
    if (const auto* op = node.as<ir::Convolution>()) return expand(*op, node.shape, operands, tuning).id();
    if (const auto* op = node.as<ir::Attention>()) return expand(*op, node.shape, operands).id();
    if (const auto* op = node.as<ir::Recurrence>()) return expand(*op, node.shape, operands, tuning).id();
    // A layer may have become a view. Views of it then merge with that, and what needs it in memory gets a copy.
    if (const auto* op = node.as<ir::View>()) return view(operands[0], op->layout).id();
    const std::size_t in_memory = node.is<ir::Aten>()                                             ? operands.size()
                                  : node.is<ir::Scatter, ir::Update, ir::Reinterpret, ir::Turn>() ? 1
                                                                                                  : 0;
    for (std::size_t i = 0; i < in_memory; ++i) node.operands[i] = storable(operands[i]).id();
    return result.add(std::move(node));
  });
  for (ir::NodeId& output : expanded.outputs) {
    expanded.origin = expanded[output].origin;
    output = storable(Value(expanded, output)).id();
  }
  return expanded;
}

}  // namespace kiln::passes
