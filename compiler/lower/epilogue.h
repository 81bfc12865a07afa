#pragma once

#include <vector>

#include "compiler/ir/graph.h"

namespace kiln::lower {

/// Gives each contraction the longest epilogue that it can compute in registers: the pointwise nodes that follow it,
/// up to one through which all its uses pass. Returns, by contraction, that last node, and -1 for other nodes.
/// An epilogue ends at a node that is `stored`, and no node is in two.
std::vector<ir::NodeId> find_epilogues(const ir::Graph& graph, const std::vector<bool>& stored);

}  // namespace kiln::lower
