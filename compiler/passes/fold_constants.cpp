#include <algorithm>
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

/// For each node, whether it is a pointwise function of weights that takes more memory than they do.
std::vector<bool> find_widened_weights(const ir::Graph& graph) {
  std::vector<std::int64_t> weight_bytes(graph.size());
  std::vector<bool> is_widened(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (!node.is<ir::Pointwise, ir::View, ir::Constant, ir::Iota>()) weight_bytes[id] = node.bytes().typical();
    for (const ir::NodeId operand : node.operands) weight_bytes[id] = std::max(weight_bytes[id], weight_bytes[operand]);
    is_widened[id] = weight_bytes[id] > 0 && node.bytes().typical() > weight_bytes[id];
  }
  return is_widened;
}

}  // namespace

FoldedGraph fold_constants(const ir::Graph& graph) {
  const std::vector<bool> foldable = find_foldable(graph);
  const std::vector<bool> in_tile = find_tile_nodes(graph);
  const std::vector<bool> is_widened = find_widened_weights(graph);

  // Walk back from what every call must compute. The foldable nodes at which the walk arrives are the folds.
  std::vector<bool> needed(graph.size());
  // A narrow table of which a call only looks up some rows stays narrow.
  std::vector<bool> needed_whole(graph.size());
  std::vector<bool> taken(graph.size());
  std::vector<std::int32_t> fold_of(graph.size(), -1);
  FoldedGraph result;
  for (const ir::NodeId output : graph.outputs) needed[output] = needed_whole[output] = true;
  for (ir::NodeId id = graph.size(); id-- > 0;) {
    const ir::Node& node = graph[id];
    // An ATen node that no fold runs must still run, for the sizes that it checks.
    if (node.has_effect() && !taken[id]) needed[id] = true;
    if (!needed[id]) continue;
    const bool costs_nothing = node.is<ir::Source, ir::Constant, ir::Iota, ir::View, ir::Reinterpret>();
    const bool is_looked_up = foldable[id] && !needed_whole[id] && (is_widened[id] || node.is<ir::View>());
    if (foldable[id] && !costs_nothing && !node.is<ir::Aten>() && !in_tile[id] && !is_looked_up) {
      fold_of[id] = static_cast<std::int32_t>(result.folds.size());
      result.folds.push_back(extract(graph, id, taken));
    } else {
      for (const ir::NodeId operand : node.operands) {
        needed[operand] = true;
        if (!is_looked_up && !(node.is<ir::Gather>() && operand == node.operands[0])) needed_whole[operand] = true;
      }
    }
  }

  result.main = rewrite(graph, [&](ir::Graph& main, ir::Node node, ir::NodeId id) {
    if (fold_of[id] >= 0) return main.add({ir::Folded{fold_of[id]}, node.dtype, node.shape, {}});
    return needed[id] ? main.add(std::move(node)) : -1;
  });
  return result;
}

}  // namespace kiln::passes
