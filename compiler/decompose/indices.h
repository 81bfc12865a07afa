#pragma once

#include <vector>

#include "compiler/decompose/formulas.h"

// What the ops that read at indices and those that write at them have in common.
namespace kiln::decompose {

/// Elements of a tensor, named as `ir::gather` takes them.
struct Places {
  Dims dims;
  std::vector<Value> indices;
  Sizes shape;
  Dims kept;
};

/// `x` with size 1 in the dimensions along which it was expanded.
Value unexpanded(Value x);

/// Indices that eager would reject stop the plan. With `wraps`, a negative one counts from the end.
Value checked(OpCall& call, Value indices, Size extent, bool wraps = false);

/// The places in `x` that the list `indices` names, checked.
Places advanced_places(OpCall& call, Value x);

}  // namespace kiln::decompose
