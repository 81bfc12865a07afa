#pragma once

#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/ir/target.h"

namespace kiln::passes {

/// What a graph is tuned for.
struct Tuning {
  ir::Target target;
  bool winograd = true;
  /// Other plans of the wrapper serve other batches, and are to share packed weights with this one.
  bool batch_varies = false;
};

/// Leaves a result in float32 where only arithmetic on halves reads it. One that anything else sees is rounded for all
/// of its users, so that they agree on its value.
ir::Graph skip_roundings(ir::Graph graph);

/// Turns each convolution, attention and recurrent layer into the primitives that suit the target best.
ir::Graph expand_layers(ir::Graph graph, const Tuning& tuning);

/// Drops the nodes that no output and no effect needs.
ir::Graph eliminate_dead_code(const ir::Graph& graph);

/// Makes one node of those that compute the same value.
ir::Graph eliminate_common_subexpressions(const ir::Graph& graph);

/// Finds attention that was written by hand, as two products with only row-wise work between them, and takes its
/// queries in the blocks of a strip, as `scaled_dot_product_attention` does.
ir::Graph block_attention(ir::Graph graph);

/// Turns each `MatMul` into a contraction, with its right operand encoded and laid out for the target's register tile.
ir::Graph pack_contractions(const ir::Graph& graph, const ir::Target& target);

/// Gives a long reduction with few results two stages, so that threads can share the first.
ir::Graph split_reductions(ir::Graph graph);

struct FoldedGraph {
  ir::Graph main;
  /// What each `Folded` node stands for: a graph with one output, whose only sources are weights.
  std::vector<ir::Graph> folds;
};

/// Moves what is computed from weights and constants alone, packing included, out of the graph that every call runs.
FoldedGraph fold_constants(const ir::Graph& graph);

}  // namespace kiln::passes
