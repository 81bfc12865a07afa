#include "compiler/lower/epilogue.h"

#include <set>

namespace kiln::lower {
namespace {

/// An epilogue is written out for every register of a row, at least.
constexpr std::size_t kLongestEpilogue = 32;

}  // namespace

std::vector<ir::NodeId> find_epilogues(const ir::Graph& graph, const std::vector<bool>& stored) {
  std::vector<std::vector<ir::NodeId>> users(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    for (const ir::NodeId operand : graph[id].operands) users[operand].push_back(id);
  }

  // Where two anchors meet, the later one takes what follows, as the earlier one's result is ready by then.
  std::vector<ir::NodeId> ends(graph.size(), -1);
  std::vector<bool> taken(graph.size());
  for (ir::NodeId anchor = graph.size(); anchor-- > 0;) {
    if (!anchors_epilogue(graph[anchor])) continue;
    std::vector<ir::NodeId> visited;
    std::set<ir::NodeId> waiting{anchor};
    while (!waiting.empty() && visited.size() < kLongestEpilogue) {
      const ir::NodeId id = waiting.extract(waiting.begin()).value();
      // A contraction's lanes run along its result, but a stack's results may go anywhere.
      const auto* view = graph[id].as<ir::View>();
      const bool rearranges = view != nullptr && view->layout.is_dense() && graph[id].count() == graph[anchor].count();
      const bool is_view = rearranges && (view->layout.is_row_major() || graph[anchor].is<ir::Stack>());
      // A sum widens what it adds in its own kernel, so that nothing wide is stored.
      const bool widens = ir::size_of(graph[id].dtype) > ir::size_of(graph[anchor].dtype);
      if (id != anchor && (taken[id] || widens || (!is_view && !graph[id].is<ir::Pointwise, ir::Repair>()))) break;
      visited.push_back(id);
      if (waiting.empty() && !is_view) ends[anchor] = id;
      if (stored[id]) break;
      waiting.insert(users[id].begin(), users[id].end());
    }
    for (const ir::NodeId id : visited) taken[id] = id <= ends[anchor];
  }
  return ends;
}

}  // namespace kiln::lower
