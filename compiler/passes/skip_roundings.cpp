#include <algorithm>
#include <ranges>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {

ir::Graph skip_roundings(ir::Graph graph) {
  const auto is_loose = [&](ir::NodeId id) { return graph[id].computes(ir::ScalarOp::LooseCast); };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), is_loose)) return graph;
  graph = eliminate_dead_code(graph);

  std::vector<bool> is_seen(graph.size());
  for (const ir::NodeId output : graph.outputs) is_seen[graph.under_views(output)] = true;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    if (is_loose(id) || graph[id].is<ir::View>()) continue;
    for (const ir::NodeId operand : graph[id].operands) is_seen[graph.under_views(operand)] = true;
  }

  ir::Graph wide = rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId id) {
    const bool is_skipped =
        is_loose(id) && (is_half(node.dtype) ? !is_seen[id] : !is_half(result[node.operands[0]].dtype));
    return is_skipped ? node.operands[0] : add_over_views(result, std::move(node));
  });
  store_outputs(wide);
  return wide;
}

}  // namespace kiln::passes
