#pragma once

#include <vector>

#include "compiler/ir/graph.h"

namespace kiln::lower {

/// Whether a node makes several registers of results at a time, so that its kernel's loops must be its own.
inline bool anchors_epilogue(const ir::Node& node) { return node.is_contraction() || node.is<ir::Stack>(); }

/// Gives each such anchor the longest epilogue that it can compute in registers: the pointwise nodes that follow it,
/// up to one through which all its uses pass. Returns, by anchor, that last node, and -1 for other nodes.
/// An epilogue ends at a node that is `stored`, and no node is in two.
std::vector<ir::NodeId> find_epilogues(const ir::Graph& graph, const std::vector<bool>& stored);

}  // namespace kiln::lower
