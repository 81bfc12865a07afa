#pragma once

#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/ir/target.h"
#include "compiler/lower/draft.h"

namespace kiln::lower {

struct Fusion {
  /// By node: whether it has a buffer. The others are computed inside the kernels that use them.
  std::vector<bool> stored;
  /// By node: the scheduled kernels that fill its buffer. An `Assemble` has none for the pieces that `is_fill`.
  std::vector<std::vector<Draft>> kernels;
};

/// Whether a piece is simple enough to be written without generating code.
bool is_fill(const ir::Node& piece, const ir::Placement& layout);

/// Decides which nodes are stored, and builds a kernel for each. A node is fused into the kernel of its users, if they
/// have one between them and computing it there does not repeat more work than storing it would cost.
Fusion fuse(const ir::Graph& graph, const ir::Target& target);

}  // namespace kiln::lower
