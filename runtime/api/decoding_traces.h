#pragma once

#include <ATen/core/TensorBody.h>

#include <map>

#include "compiler/ir/graph.h"

namespace kiln::runtime {

/// The arguments of `kiln::decode_weight`.
struct EncodedWeight {
  at::Tensor panels;
  ir::WordFormat format;
  ir::Shape size;
  std::int64_t column_dim = 0;
  bool channels_last = false;
  ir::DType dtype = ir::DType::Float32;
};

/// For a trace whose captures are to become these weights' panels. It decodes each just before each use, and a large
/// one piece by piece, so that a replay never holds much of them.
void add_decoding(ir::Trace& trace, const std::map<ir::ValueId, const EncodedWeight*>& weights);

}  // namespace kiln::runtime
