#pragma once

#include "compiler/ir/value.h"
#include "compiler/passes/passes.h"

namespace kiln::passes {

using ir::DType;
using ir::ScalarOp;
using ir::Size;
using ir::Sizes;
using ir::Value;

/// These give the primitives for a layer whose result has `shape`.
Value expand(const ir::Convolution& op, const Sizes& shape, const std::vector<Value>& operands, ir::Encoding of_filters,
             const Tuning& tuning);
Value expand(const ir::Attention& op, const Sizes& shape, const std::vector<Value>& operands, const Tuning& tuning);
Value expand(const ir::Recurrence& op, const Sizes& shape, const std::vector<Value>& operands, const Tuning& tuning);

}  // namespace kiln::passes
