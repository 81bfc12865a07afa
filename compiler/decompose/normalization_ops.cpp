#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

Dims trailing_dims(const OpCall& call, Value x) {
  return dims_from(x.rank() - std::ssize(call.sizes("normalized_shape")), x.rank());
}

Normalized layer_norm(const OpCall& call) {
  const Value x = call.tensor("input");
  Normalized result = normalize(x, trailing_dims(call, x), call.real("eps"));
  result.output = scale_and_shift(result.output, call.optional_tensor("weight"), call.optional_tensor("bias"));
  return result;
}

Results layer_norm_with_statistics(OpCall& call) {
  const Normalized result = layer_norm(call);
  return {result.output, result.mean, result.inverse_deviation};
}

Results rms_norm(OpCall& call) {
  const Value x = call.tensor("input");
  const double machine_epsilon =
      x.dtype() == DType::Float32 ? std::numeric_limits<float>::epsilon() : std::numeric_limits<double>::epsilon();
  const Value mean_square =
      mean(x * x, trailing_dims(call, x)) + (call.has("eps") ? call.real("eps") : machine_epsilon);
  return scale_and_shift(x * (1 / sqrt(mean_square)), call.optional_tensor("weight"), std::nullopt);
}

/// A vector, shaped to broadcast along `x`'s channels.
Value along_channels(Value vector, Value x) {
  support_only(vector.dtype() == x.dtype());
  Sizes shape(x.shape().size(), 1);
  shape.at(1) = x.size(1);
  return reshape(vector, shape);
}

std::optional<Value> by_channel(const OpCall& call, std::string_view name, Value x) {
  return call.has(name) ? std::optional(along_channels(call.tensor(name), x)) : std::nullopt;
}

Value affine_by_channel(const OpCall& call, Value x) {
  return scale_and_shift(x, by_channel(call, "weight", x), by_channel(call, "bias", x));
}

/// The factor and the offset depend on weights alone, so they fold, and one multiply-add is left.
Value with_running_statistics(const OpCall& call, Value x) {
  const auto [factor, offset] = running_statistics(call);
  return mul_add(x, along_channels(factor, x), along_channels(offset, x));
}

/// Unlike the other normalisations, these take a variance of 0 with an epsilon of 0 to give zeros.
Value with_own_statistics(const OpCall& call, Value x, const Dims& dims) {
  support_only(!call.has("running_mean") && !call.has("running_var"));
  const double epsilon = call.real("eps");
  const Normalized result = normalize(x, dims, epsilon);
  if (static_cast<float>(epsilon) != 0) return affine_by_channel(call, result.output);
  return affine_by_channel(call, where(is_inf(result.inverse_deviation), 0, result.output));
}

// One that updates its running statistics writes to them, and so never gets here.
Results batch_norm(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  if (!call.flag("training")) return with_running_statistics(call, x);
  Dims dims = dims_from(1, x.rank());
  dims[0] = 0;
  return with_own_statistics(call, x, dims);
}

Results instance_norm(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  if (!call.flag("use_input_stats")) return with_running_statistics(call, x);
  return with_own_statistics(call, x, dims_from(2, x.rank()));
}

Results group_norm(OpCall& call) {
  const Value x = call.tensor("input");
  const Value grouped = split_dim(x, 1, call.integer("num_groups"));
  const Value output = normalize(grouped, dims_from(2, grouped.rank()), call.real("eps")).output;
  return affine_by_channel(call, reshape(output, x.shape()));
}

}  // namespace

OpTable normalization_ops() {
  return {
      {"layer_norm", [](OpCall& c) { return layer_norm(c).output; }},
      {"native_layer_norm", layer_norm_with_statistics},
      {"rms_norm", rms_norm},
      {"batch_norm", batch_norm},
      {"instance_norm", instance_norm},
      {"group_norm", group_norm},
  };
}

}  // namespace kiln::decompose
