#include "compiler/lower/epilogue.h"

#include <set>

namespace kiln::lower {
namespace {

/// An epilogue is written out for every register of a tile.
constexpr std::size_t kLongestEpilogue = 32;

}  // namespace

std::vector<ir::NodeId> find_epilogues(const ir::Graph& graph, const std::vector<bool>& stored) {
  std::vector<std::vector<ir::NodeId>> users(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    for (const ir::NodeId operand : graph[id].operands) users[operand].push_back(id);
  }

  // Where two contractions meet, the later one takes what follows, as the earlier one's result is ready by then.
  std::vector<ir::NodeId> ends(graph.size(), -1);
  std::vector<bool> taken(graph.size());
  for (ir::NodeId contraction = graph.size(); contraction-- > 0;) {
    if (!graph[contraction].is_contraction()) continue;
    std::vector<ir::NodeId> visited;
    std::set<ir::NodeId> waiting{contraction};
    while (!waiting.empty() && visited.size() < kLongestEpilogue) {
      const ir::NodeId id = waiting.extract(waiting.begin()).value();
      const bool is_reshape = graph.under_reshapes(id) != id;
      if (id != contraction && (taken[id] || (!is_reshape && !graph[id].is<ir::Pointwise>()))) break;
      visited.push_back(id);
      if (waiting.empty() && !is_reshape) ends[contraction] = id;
      if (stored[id]) break;
      waiting.insert(users[id].begin(), users[id].end());
    }
    for (const ir::NodeId id : visited) taken[id] = id <= ends[contraction];
  }
  return ends;
}

}  // namespace kiln::lower
