#include <map>
#include <utility>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

/// The graph of all that `root` is computed from. Marks the nodes that it took.
ir::Graph extract(const ir::Graph& graph, ir::NodeId root, std::vector<bool>& taken) {
  std::map<ir::NodeId, ir::NodeId> renamed;
  std::vector<ir::NodeId> pending{root};
  while (!pending.empty()) {
    const ir::NodeId id = pending.back();
    pending.pop_back();
    if (renamed.emplace(id, -1).second)
      pending.insert(pending.end(), graph[id].operands.begin(), graph[id].operands.end());
  }
  ir::Graph fold;
  for (auto& [id, new_id] : renamed) {
    ir::Node node = graph[id];
    for (ir::NodeId& operand : node.operands) operand = renamed.at(operand);
    new_id = fold.add(std::move(node));
    taken[id] = true;
  }
  fold.outputs = {renamed.at(root)};
  return fold;
}

}  // namespace

FoldedGraph fold_constants(const ir::Graph& graph) {
  const std::vector<bool> foldable = find_foldable(graph);

  // Walk back from what every call must compute. The foldable nodes at which the walk arrives are the folds.
  std::vector<bool> needed(graph.size());
  std::vector<bool> taken(graph.size());
  std::vector<std::int32_t> fold_of(graph.size(), -1);
  FoldedGraph result;
  for (const ir::NodeId output : graph.outputs) needed[output] = true;
  for (ir::NodeId id = graph.size(); id-- > 0;) {
    const ir::Node& node = graph[id];
    // An ATen node that no fold runs must still run, for the sizes that it checks.
    if (node.has_effect() && !taken[id]) needed[id] = true;
    if (!needed[id]) continue;
    const bool costs_nothing = node.is<ir::Source, ir::Constant, ir::Iota, ir::View, ir::Reinterpret>();
    if (foldable[id] && !costs_nothing && !node.is<ir::Aten>()) {
      fold_of[id] = static_cast<std::int32_t>(result.folds.size());
      result.folds.push_back(extract(graph, id, taken));
    } else {
      for (const ir::NodeId operand : node.operands) needed[operand] = true;
    }
  }

  result.main = rewrite(graph, [&](ir::Graph& main, ir::Node node, ir::NodeId id) {
    if (fold_of[id] >= 0) return main.add({ir::Folded{fold_of[id]}, node.dtype, node.shape, {}});
    return needed[id] ? main.add(std::move(node)) : -1;
  });
  return result;
}

}  // namespace kiln::passes
