#pragma once

#include <functional>
#include <vector>

#include "compiler/ir/value.h"

namespace kiln::passes {

/// Adds to the new graph whatever stands for a node, whose operands are already the new graph's, and returns it; or
/// returns -1 for a node that nothing will ask for. `old_id` is the node's number in the old graph.
using Rewrite = std::function<ir::NodeId(ir::Graph& graph, ir::Node node, ir::NodeId old_id)>;

/// Builds a graph anew, node by node.
ir::Graph rewrite(const ir::Graph& graph, const Rewrite& replace);

/// Adds a node whose operands may have become views. A view merges with them, and what needs one in memory gets a copy.
ir::NodeId add_over_views(ir::Graph& graph, ir::Node node);
/// The same for the graph's outputs.
void store_outputs(ir::Graph& graph);

/// The views that make `x`, of another base. With a `unit`, each of its elements stands for so many of `x`'s base.
ir::Value with_views_of(ir::Value x, ir::Value base, std::int64_t unit = 1);

/// For each node, the encoding that a product may give it: the finest of those of the weights that it is computed from.
std::vector<ir::Encoding> find_encodings(const ir::Graph& graph);

/// For each node, whether it is computed from weights and constants alone, and is worth keeping.
std::vector<bool> find_foldable(const ir::Graph& graph);

}  // namespace kiln::passes
