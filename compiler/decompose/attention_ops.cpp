#include <array>
#include <cmath>
#include <string>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// The tensors are [..., heads, length, depth]. The mask is added to the scores, or is true where a key may be seen.
Value attend(Value query, Value key, Value value, const ir::Attention& op, std::optional<Value> mask = std::nullopt) {
  const DType dtype = floating(query).dtype();
  support_only(key.dtype() == dtype && value.dtype() == dtype);
  const Size queries = query.size(-2);
  const Size keys = key.size(-2);
  Sizes batch;
  for (const Value& x : {query, key, value})
    batch = ir::broadcast_shapes(batch, {x.shape().begin(), x.shape().end() - 2});
  const auto flattened = [&](Value x, Size rows, Size columns) {
    return reshape(broadcast_to(x, batch_shape(batch, rows, columns)), {count_of(batch), rows, columns});
  };

  std::vector<Value> operands{flattened(query, queries, query.size(-1)),
                              transpose(flattened(key, keys, key.size(-1)), 1, 2),
                              flattened(value, keys, value.size(-1))};
  if (mask) {
    const Value bias = mask->dtype() == DType::Bool ? where(*mask, 0, constant(key.graph(), -kInfinity, dtype)) : *mask;
    const Sizes whole = batch_shape(batch, queries, keys);
    support_only(bias.dtype() == dtype && agree(ir::broadcast_shapes(bias.shape(), whole), whole));
    operands.push_back(flattened(bias, queries, keys));
  }
  const Size columns = value.size(-1);
  return reshape(make(op, {count_of(batch), queries, columns}, operands), batch_shape(batch, queries, columns));
}

/// Gives each of the query's heads its group's key or value, as a view.
Value share_heads(Value x, Size heads) {
  Sizes repeated = unsqueeze(x, -3).shape();
  repeated.rbegin()[2] = heads / x.size(-3);
  Sizes shape = x.shape();
  shape.rbegin()[2] = heads;
  return reshape(broadcast_to(unsqueeze(x, -3), repeated), shape);
}

/// A call of `scaled_dot_product_attention`, or of the kernels that it calls when it trains.
struct AttentionCall {
  explicit AttentionCall(const OpCall& call)
      : query(call.tensor("query")),
        key(call.tensor("key")),
        value(call.tensor("value")),
        mask(call.optional_tensor("attn_mask")),
        op{call.has("scale") ? call.real("scale") : 1 / std::sqrt(query.size(-1).fixed()), call.flag("is_causal")} {
    support_only(call.real("dropout_p") == 0);
    if (call.has("enable_gqa") && !call.flag("enable_gqa")) return;
    key = share_heads(key, query.size(-3));
    value = share_heads(value, query.size(-3));
  }

  [[nodiscard]] Value output() const { return attend(query, key, value, op, mask); }

  [[nodiscard]] Value scores() const {
    support_only(!mask || mask->dtype() == query.dtype());
    const Value all = scale_and_shift(matrix_product(query, transpose(key, -1, -2)) * op.scale, std::nullopt, mask);
    const auto position = [&](std::int64_t dim) {
      return cast(index_along(all.graph(), all.shape(), all.dim(dim)), DType::Int32);
    };
    return op.causal ? where(less(position(-2), position(-1)), -kInfinity, all) : all;
  }

  Value query;
  Value key;
  Value value;
  std::optional<Value> mask;
  ir::Attention op;
};

/// Only an ATen step would read the second result, since `attention_gradients` works it out again.
Results with_log_sum_exp(OpCall& call) {
  const AttentionCall attention(call);
  const Value output = attention.output();
  const Value scores = attention.scores();
  const Value peak = finite_peak(scores, {-1});
  const Value total = sum(exp(scores - peak), {-1});
  return {output, where(equal(total, 0), 0, log(total) + peak)};
}

/// A thread takes one head from its scores to its three gradients, so the scores of all heads never exist at once.
Results attention_gradients(OpCall& call) {
  const AttentionCall in(call);
  const Value gradient = call.operand("grad_out", floating(in.query).dtype());
  const auto by_heads = [&] {
    const ir::StripScope strip(call.graph(), in.query.size(0) * in.query.size(1));
    const Value scores = in.scores();
    const Value raised = apply(ScalarOp::Decay, scores - finite_peak(scores, {-1}));
    const Value total = reduce(ScalarOp::Add, raised, {-1});
    const Value weights = stored(raised * where(equal(total, 0), 0, 1 / total));
    const Value of_weights = matrix_product(gradient, transpose(in.value, -1, -2));
    const Value of_scores = weights * (of_weights - reduce(ScalarOp::Add, weights * of_weights, {-1})) * in.op.scale;
    return std::vector{matrix_product(of_scores, in.key), matrix_product(transpose(of_scores, -1, -2), in.query),
                       matrix_product(transpose(weights, -1, -2), gradient)};
  }();
  const auto over_group = [&](Value x, std::string_view name) {
    return sum(split_dim(x, 1, call.shape_of(name)[1]), {2});
  };
  return {by_heads[0], over_group(by_heads[1], "key"), over_group(by_heads[2], "value")};
}

/// True where the fast paths hide a key, to broadcast against [batch, heads, queries, keys].
Value hidden_keys(const OpCall& call) {
  constexpr std::int64_t kByKey = 1;
  const Value mask = call.operand("mask", DType::Bool);
  support_only(mask.rank() == 4 || mask.rank() == 2);
  return mask.rank() == 2 && call.integer("mask_type") == kByKey ? reshape(mask, {mask.size(0), 1, 1, mask.size(1)})
                                                                 : mask;
}

/// What the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` share. Gives the output, and the
/// weights where they are asked for.
std::vector<Value> multi_head(const OpCall& call, const std::array<Value, 3>& inputs, std::int64_t heads) {
  const Sizes& shape = inputs[0].shape();
  const std::int64_t width = shape.back().fixed();
  const std::int64_t depth = width / heads;
  const auto projected = [&](std::int64_t i) {
    const auto part = [&](std::string_view name) { return slice(call.tensor(name), 0, i * width, width); };
    return transpose(
        reshape(linear(inputs.at(i), part("qkv_weight"), part("qkv_bias")), {shape[0], shape[1], heads, depth}), 1, 2);
  };
  const auto [query, key, value] = std::array{projected(0), projected(1), projected(2)};
  const double scale = 1 / std::sqrt(depth);
  const auto output_of = [&](Value mixed) {
    return linear(reshape(transpose(mixed, 1, 2), shape), call.tensor("proj_weight"), call.tensor("proj_bias"));
  };
  if (!call.has("mask") && !call.flag("need_weights")) return {output_of(attend(query, key, value, {scale}))};

  // On these paths a row that may see no key gives NaN, as a plain softmax does.
  Value scores = matrix_product(query, transpose(key, -1, -2)) * scale;
  if (call.has("mask")) scores = where(hidden_keys(call), -kInfinity, scores);
  const Value weights = softmax(scores, {-1});
  std::vector<Value> results{output_of(matrix_product(weights, value))};
  if (call.flag("need_weights")) results.push_back(call.flag("average_attn_weights") ? mean(weights, {1}) : weights);
  return results;
}

Results multi_head_attention(OpCall& call) {
  return multi_head(call, {call.tensor("query"), call.tensor("key"), call.tensor("value")}, call.integer("num_head"));
}

Results encoder_layer(OpCall& call) {
  const auto with_residual = [&](Value x, const std::string& norm, const auto& block) {
    const auto normalized = [&](Value y) {
      return scale_and_shift(normalize(y, {-1}, call.real("eps")).output, call.tensor("norm_weight_" + norm),
                             call.tensor("norm_bias_" + norm));
    };
    return call.flag("norm_first") ? block(normalized(x)) + x : normalized(block(x) + x);
  };
  const auto self_attention = [&](Value x) { return multi_head(call, {x, x, x}, call.integer("num_heads")).front(); };
  const auto feed_forward = [&](Value x) {
    const Value hidden = linear(x, call.tensor("ffn_weight_1"), call.tensor("ffn_bias_1"));
    return linear(call.flag("use_gelu") ? gelu(hidden) : relu(hidden), call.tensor("ffn_weight_2"),
                  call.tensor("ffn_bias_2"));
  };
  return with_residual(with_residual(call.tensor("src"), "1", self_attention), "2", feed_forward);
}

}  // namespace

OpTable attention_ops() {
  return {
      {"scaled_dot_product_attention", [](OpCall& c) { return AttentionCall(c).output(); }},
      {"_scaled_dot_product_flash_attention_for_cpu", with_log_sum_exp},
      {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_gradients},
      {"_native_multi_head_attention", multi_head_attention},
      {"_transformer_encoder_layer_fwd", encoder_layer},
  };
}

}  // namespace kiln::decompose
