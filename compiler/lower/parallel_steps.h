#pragma once

#include "compiler/lower/program.h"

namespace kiln::lower {

/// Adds the parts of `more` to `step`.
void append(ComputeStep& step, ComputeStep more);

/// Makes one step of products that follow one another, share an operand and do not need each other, as the projections
/// to queries, keys and values do. They then cost one barrier and share out more evenly, and keep their own epilogues.
void merge_parallel_products(Program& program);

}  // namespace kiln::lower
