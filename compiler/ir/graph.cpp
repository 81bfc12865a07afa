#include "compiler/ir/graph.h"

#include <algorithm>
#include <utility>

namespace kiln::ir {

NodeId Graph::add(Node node) {
  if (node.origin < 0) node.origin = origin;
  if (node.strip.number == 0 && !node.is<View, Constant, Iota>()) node.strip = strip;
  nodes_.push_back(std::move(node));
  return size() - 1;
}

Graph Graph::successor() const {
  Graph next;
  next.strips_ = strips_;
  return next;
}

NodeId Graph::under_views(NodeId id) const {
  while (nodes_[id].is<View>()) id = nodes_[id].operands[0];
  return id;
}

NodeId Graph::under_reshapes(NodeId id) const {
  while (const auto* view = nodes_[id].as<View>()) {
    const NodeId operand = nodes_[id].operands[0];
    if (view->layout.offset != 0 || !view->layout.is_row_major() || nodes_[id].count() != nodes_[operand].count())
      break;
    id = operand;
  }
  return id;
}

std::vector<NodeId> find_conditions(const Graph& graph) {
  constexpr NodeId kUnused = -2;
  std::vector<NodeId> conditions(graph.size(), kUnused);
  for (const NodeId output : graph.outputs) conditions[output] = -1;
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (conditions[id] == kUnused || conditions[id] >= id || node.has_effect()) conditions[id] = -1;
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      const NodeId condition = node.is<Repair>() && i == 1 ? graph.under_reshapes(node.operands[2]) : conditions[id];
      NodeId& known = conditions[node.operands[i]];
      known = known == kUnused || known == condition ? condition : -1;
    }
  }
  return conditions;
}

std::vector<bool> find_repeated(const Graph& graph) {
  std::vector<bool> repeated(graph.size());
  bool is_in_loop = false;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<Carried, Scan>()) {
      repeated[id] = is_in_loop = node.is<Carried>();
    } else {
      // A strip is one step, so all of it is repeated or none.
      repeated[id] = (is_in_loop && node.strip.number != 0) ||
                     std::ranges::any_of(node.operands, [&](NodeId operand) { return repeated[operand]; });
    }
  }
  return repeated;
}

std::vector<bool> find_tile_nodes(const Graph& graph) {
  std::vector<bool> in_tile(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!in_tile[id] && !graph[id].is_contraction()) continue;
    for (const NodeId operand : graph[id].operands) in_tile[operand] = graph[operand].is<Pointwise, Reduce>();
  }
  return in_tile;
}

}  // namespace kiln::ir
