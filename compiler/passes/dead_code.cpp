#include <utility>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {

ir::Graph eliminate_dead_code(const ir::Graph& graph) {
  std::vector<bool> live(graph.size());
  for (const ir::NodeId output : graph.outputs) live[output] = true;
  for (ir::NodeId id = graph.size(); id-- > 0;) {
    if (graph[id].has_effect()) live[id] = true;
    if (!live[id]) continue;
    for (const ir::NodeId operand : graph[id].operands) live[operand] = true;
  }
  return rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId id) {
    return live[id] ? result.add(std::move(node)) : -1;
  });
}

}  // namespace kiln::passes
