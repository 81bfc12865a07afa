#include "compiler/ir/graph.h"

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

}  // namespace kiln::ir
