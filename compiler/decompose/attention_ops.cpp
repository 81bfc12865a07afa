#include <algorithm>
#include <cmath>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// Queries are taken in blocks whose scores are about this large, so memory is linear in the length.
constexpr std::int64_t kScoreBytes = 4 << 20;
constexpr std::int64_t kFewestQueries = 96;
/// Causal blocks skip the keys that they cannot see, in this many lengths at most: each length is another kernel.
constexpr std::int64_t kCausalLengths = 4;

/// The tensors are [..., heads, length, depth].
struct Attention {
  Value query;
  Value key;
  Value value;
  double scale = 1;
  /// Added to the scores, or true where a key may be seen.
  std::optional<Value> mask;
  bool causal = false;
};

Value attend_block(const Attention& in, std::int64_t first, std::int64_t queries, std::int64_t keys) {
  Value scores =
      matrix_product(slice(in.query, -2, first, queries), slice(transpose(in.key, -1, -2), -1, 0, keys)) * in.scale;
  if (in.mask) {
    Shape whole = scores.shape();
    whole.rbegin()[1] = in.query.size(-2);
    whole.back() = in.key.size(-2);
    const Value bias = in.mask->dtype() == DType::Bool
                           ? where(*in.mask, 0, constant(scores.graph(), -kInfinity, scores.dtype()))
                           : *in.mask;
    support_only(bias.dtype() == scores.dtype() && ir::broadcast_shapes(bias.shape(), whole) == whole);
    scores = scores + slice(slice(broadcast_to(bias, whole), -2, first, queries), -1, 0, keys);
  }
  if (in.causal) {
    const auto positions = [&](std::int64_t length) { return cast(iota(scores.graph(), {length}), DType::Int32); };
    const Value row = unsqueeze(slice(positions(in.query.size(-2)), 0, first, queries), 1);
    scores = where(less(broadcast_to(row, scores.shape()), positions(keys)), -kInfinity, scores);
  }
  // Dividing after the product is less work. A row that may see no key gives zeros, as eager's does.
  const Value weights = exp(scores - finite_peak(scores, {-1}));
  const Value total = sum(weights, {-1});
  return matrix_product(weights, slice(in.value, -2, 0, keys)) * where(equal(total, 0), 0, 1 / total);
}

Value attend(const Attention& in) {
  const std::int64_t queries = in.query.size(-2);
  const std::int64_t keys = in.key.size(-2);
  const std::int64_t bytes_per_query =
      in.query.count() / queries / in.query.size(-1) * keys * size_of(in.query.dtype());
  const std::int64_t block =
      ir::ceil_div(queries, ir::ceil_div(queries, std::max(kScoreBytes / bytes_per_query, kFewestQueries)));
  std::vector<Value> blocks;
  for (std::int64_t first = 0; first < queries; first += block) {
    const std::int64_t count = std::min(block, queries - first);
    const std::int64_t visible = in.causal ? ir::round_up(first + count, ir::ceil_div(keys, kCausalLengths)) : keys;
    blocks.push_back(attend_block(in, first, count, std::min(visible, keys)));
  }
  return concat(blocks, -2);
}

/// Gives each of the query's heads its group's key or value, as a view.
Value share_heads(Value x, std::int64_t heads) {
  Shape repeated = unsqueeze(x, -3).shape();
  repeated.rbegin()[2] = heads / x.size(-3);
  Shape shape = x.shape();
  shape.rbegin()[2] = heads;
  return reshape(broadcast_to(unsqueeze(x, -3), repeated), shape);
}

Results scaled_dot_product_attention(OpCall& call) {
  support_only(call.real("dropout_p") == 0);
  Attention in{call.tensor("query"), call.tensor("key"), call.tensor("value")};
  in.scale = call.has("scale") ? call.real("scale") : 1 / std::sqrt(static_cast<double>(in.query.size(-1)));
  in.mask = call.optional_tensor("attn_mask");
  in.causal = call.flag("is_causal");
  if (call.flag("enable_gqa")) {
    in.key = share_heads(in.key, in.query.size(-3));
    in.value = share_heads(in.value, in.query.size(-3));
  }
  return attend(in);
}

}  // namespace

OpTable attention_ops() { return {{"scaled_dot_product_attention", scaled_dot_product_attention}}; }

}  // namespace kiln::decompose
