#pragma once

#include <vector>

#include "compiler/decompose/geometry.h"
#include "compiler/ir/graph.h"
#include "compiler/ir/recording.h"

namespace kiln::decompose {

struct Functional {
  ir::Graph graph;
  /// Beside the graph's outputs, which are their last contents: the storages that the trace made and returns views of,
  /// and the caller's storages that it wrote. Those of a forward pass come first, beside the operands of the
  /// `Handover`.
  std::vector<ir::StorageId> output_storages;
  /// By node of the trace: whether it became primitives, rather than an `Aten` node.
  std::vector<bool> generated;
};

/// Turns a recording into pure values. Each storage is a variable that holds an array, each tensor is a view of one,
/// and a write gives the variable a new array. So an op that only makes views needs no rule: its layouts were observed.
/// `encodings` are beside the trace's captures, or empty.
Functional functionalize(const ir::Recording& recording, const Geometry& geometry, ir::DType default_dtype,
                         const std::vector<ir::Encoding>& encodings = {});

}  // namespace kiln::decompose
