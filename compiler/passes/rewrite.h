#pragma once

#include <functional>
#include <vector>

#include "compiler/ir/graph.h"

namespace kiln::passes {

/// Adds to the new graph whatever stands for a node, whose operands are already the new graph's, and returns it; or
/// returns -1 for a node that nothing will ask for. `old_id` is the node's number in the old graph.
using Rewrite = std::function<ir::NodeId(ir::Graph& graph, ir::Node node, ir::NodeId old_id)>;

/// Builds a graph anew, node by node.
ir::Graph rewrite(const ir::Graph& graph, const Rewrite& replace);

/// For each node, whether it is computed from weights and constants alone, and is worth keeping.
std::vector<bool> find_foldable(const ir::Graph& graph);

}  // namespace kiln::passes
