#include "compiler/decompose/op_table.h"

#include "compiler/ir/internal_error.h"

namespace kiln::decompose {

std::string_view table_name(std::string_view op) {
  constexpr std::string_view kNamespace = "aten::";
  if (!op.starts_with(kNamespace)) return {};
  op = op.substr(kNamespace.size(), op.find('.') - kNamespace.size());
  if (op.ends_with('_') && !op.ends_with("__")) op.remove_suffix(1);
  return op;
}

const Decomposition* find_decomposition(std::string_view op) {
  static const OpTable table = [] {
    OpTable all;
    for (const auto part : {pointwise_ops, activation_ops, activation_gradients, reduction_ops, loss_ops,
                            normalization_ops, matmul_ops, einsum_ops, convolution_ops, pooling_ops, attention_ops,
                            recurrent_ops, indexing_ops, scatter_ops, movement_ops, resampling_ops, factory_ops}) {
      OpTable rows = part();
      all.merge(rows);
      ir::check(rows.empty(), "an op has two decompositions");
    }
    return all;
  }();
  static const OpTable own{{kDecodeWeight, decode_weight}, {kEncodeWeight, encode_weight}};
  if (const auto row = own.find(op); row != own.end()) return &row->second;
  // `torch.special` repeats many ops under their own names.
  constexpr std::string_view kSpecial = "special_";
  const std::string_view name = table_name(op);
  const auto row = table.find(name.substr(name.starts_with(kSpecial) ? kSpecial.size() : 0));
  return row == table.end() ? nullptr : &row->second;
}

}  // namespace kiln::decompose
