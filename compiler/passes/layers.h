#pragma once

#include "compiler/ir/value.h"
#include "compiler/passes/passes.h"

namespace kiln::passes {

using ir::DType;
using ir::ScalarOp;
using ir::Size;
using ir::Sizes;
using ir::Value;

/// For a layer that never waits for memory. Without an instruction for bfloat16, float32 is faster there. Under
/// integers it rounds all the same, so that every CPU gives the same results.
inline bool may_round(ir::Encoding encoding, const ir::Target& target) {
  return encoding >= (target.dots_pairs ? ir::Encoding::BFloat16 : ir::Encoding::Int8);
}

/// These give the primitives for a layer whose result has `shape`.
Value expand(ir::Convolution op, const Sizes& shape, const std::vector<Value>& operands, ir::Encoding of_filters,
             const Tuning& tuning);
Value expand(const ir::Attention& op, const Sizes& shape, const std::vector<Value>& operands,
             ir::Encoding of_projection, const Tuning& tuning);
Value expand(const ir::FilterGradient& op, const Sizes& shape, const std::vector<Value>& operands,
             const Tuning& tuning);
Value expand(const ir::Recurrence& op, const Sizes& shape, const std::vector<Value>& operands, const Tuning& tuning);

}  // namespace kiln::passes
