#include <algorithm>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/indices.h"
#include "compiler/decompose/op_table.h"
#include "compiler/ir/panels.h"

namespace kiln::decompose {

Results decode_weight(OpCall& call) {
  const Value panels = unsqueeze(call.tensor("panels"), 0);
  const ir::WordFormat format{ir::encoding_of_bits(call.integer("bits")), call.integer("group")};
  const Sizes size = call.sizes("size");
  const std::int64_t column_dim = call.integer("column_dim");
  const Size columns = size.at(column_dim);
  const Sizes shape{columns, count_of(size) / columns};
  const Value matrix = make(call.graph(), {ir::Decoded{format}, DType::Float32, shape, {panels.id()}});
  if (call.has("rows"))
    return reshape(index_select(matrix, 0, checked(call, call.tensor("rows"), columns)), call.result_shape());
  if (column_dim == 1) return transpose(matrix, 0, 1);
  Sizes channels_last = size;
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  return move_dim(reshape(matrix, channels_last), -1, 1);
}

Results encode_weight(OpCall& call) {
  const ir::WordFormat format{ir::encoding_of_bits(call.integer("bits")), call.integer("group")};
  return encode(unsqueeze(call.tensor("matrix"), 0), format, call.result_shape().back().fixed());
}

}  // namespace kiln::decompose
