#pragma once

#include "compiler/ir/panels.h"
#include "compiler/ir/target.h"

namespace kiln::passes {

/// Weights as `ir::encode` gives them.
struct EncodedMatrix {
  ir::Value panels;
  ir::WordFormat format;
  ir::Size columns;
};

/// The widest tile for weights in this format. Their panels' width is a multiple of it, or else narrower.
std::int64_t widest_tile(const ir::WordFormat& format, const ir::Target& target);

/// The contraction of `a`, [batch, m, k], with the weights.
ir::Value encoded_product(ir::Value a, EncodedMatrix weights, bool is_in_loop, const ir::Target& target);

}  // namespace kiln::passes
