#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string_view>
#include <vector>

#include "compiler/decompose/op_call.h"

namespace kiln::decompose {

/// An op's tensor results, in order. Each is then cast to the recorded dtype, and may lack or have extra dimensions of
/// size 1. A row may leave out the last ones, and then serves only the calls in which nothing uses those.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor): most ops have one result, and return it as it is.
  Results(ir::Value value) : values{value} {}
  Results(std::initializer_list<ir::Value> values) : values(values) {}
  Results(std::vector<ir::Value> values) : values(std::move(values)) {}
  // NOLINTEND(google-explicit-constructor)
  std::vector<ir::Value> values;
};

using Decomposition = std::function<Results(OpCall&)>;

/// By the name of an op, without `aten::`. A row serves all its overloads and its in-place form.
using OpTable = std::map<std::string_view, Decomposition>;

/// Gives the first name of each pair the row of the second.
inline void add_aliases(OpTable& table, std::initializer_list<std::pair<std::string_view, std::string_view>> aliases) {
  for (const auto& [alias, name] : aliases) table.emplace(alias, table.at(name));
}

OpTable pointwise_ops();
OpTable activation_ops();
OpTable activation_gradients();
OpTable reduction_ops();
OpTable loss_ops();
OpTable normalization_ops();
OpTable matmul_ops();
OpTable einsum_ops();
OpTable convolution_ops();
OpTable pooling_ops();
OpTable attention_ops();
OpTable recurrent_ops();
OpTable indexing_ops();
OpTable scatter_ops();
OpTable movement_ops();
OpTable resampling_ops();
OpTable factory_ops();

/// kiln's own ops, for compact files. A saved trace calls the first, and a save runs the second as a plan.
constexpr std::string_view kDecodeWeight = "kiln::decode_weight";
constexpr std::string_view kEncodeWeight = "kiln::encode_weight";
Results decode_weight(OpCall& call);
Results encode_weight(OpCall& call);

/// "add" for "aten::add_.Tensor", and nothing for an op of another namespace.
std::string_view table_name(std::string_view op);

/// Null for an op that has none.
const Decomposition* find_decomposition(std::string_view op);

}  // namespace kiln::decompose
