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
Normalized with_own_statistics(const OpCall& call, Value x, const Dims& dims) {
  const double epsilon = call.real("eps");
  Normalized result = normalize(x, dims, epsilon);
  if (static_cast<float>(epsilon) == 0) {
    result.output = where(is_inf(result.inverse_deviation), 0, result.output);
    result.inverse_deviation = where(is_inf(result.inverse_deviation), 0, result.inverse_deviation);
  }
  result.output = affine_by_channel(call, result.output);
  return result;
}

Dims all_but_channels(Value x) {
  Dims dims = dims_from(1, x.rank());
  dims[0] = 0;
  return dims;
}

/// With the batch's mean and inverse deviation, where it uses them.
std::vector<Value> batch_norm(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  if (!call.flag("training")) return {with_running_statistics(call, x)};
  const Dims dims = all_but_channels(x);
  const Normalized result = with_own_statistics(call, x, dims);
  const auto update = [&](std::string_view name, Value latest) {
    if (!call.has(name)) return;
    const double momentum = call.real("momentum");
    call.update_statistic(name, latest * momentum + along_channels(call.tensor(name), x) * (1 - momentum));
  };
  const Size samples = x.count() / x.size(1);
  update("running_mean", result.mean);
  update("running_var", result.variance * samples / (samples - 1));
  return {result.output, result.mean, result.inverse_deviation};
}

Results instance_norm(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  if (!call.flag("use_input_stats")) return with_running_statistics(call, x);
  return with_own_statistics(call, x, dims_from(2, x.rank())).output;
}

std::vector<Value> group_norm(const OpCall& call, std::int64_t groups) {
  const Value x = call.tensor("input");
  const Value grouped = split_dim(x, 1, groups);
  const Normalized result = normalize(grouped, dims_from(2, grouped.rank()), call.real("eps"));
  return {affine_by_channel(call, reshape(result.output, x.shape())), result.mean, result.inverse_deviation};
}

/// From the gradient of `unit`, which is an input normalised over `dims`, to that of the input.
Value through_normalisation(Value gradient, Value unit, Value inverse_deviation, const Dims& dims) {
  return (gradient - mean(gradient, dims) - unit * mean(gradient * unit, dims)) * inverse_deviation;
}

/// A statistic that the forward pass gave, shaped as one of `x` over `dims`.
Value statistic(const OpCall& call, std::string_view name, Value x, const Dims& dims) {
  Sizes shape = x.shape();
  for (const std::int64_t d : dims) shape[d] = 1;
  return reshape(call.operand(name, x.dtype()), shape);
}

/// The gradients of the input, and of a weight and a bias that are shared along `shared`.
Results all_gradients(const OpCall& call, const std::function<Value()>& of_input, Value unit, const Dims& shared) {
  const Value gradient = call.operand("grad_out", unit.dtype());
  return call.as_given({of_input, [&] { return sum(gradient * unit, shared); }, [&] { return sum(gradient, shared); }});
}

Results layer_norm_gradients(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  const Dims dims = trailing_dims(call, x);
  const Value inverse_deviation = statistic(call, "rstd", x, dims);
  const Value unit = (x - statistic(call, "mean", x, dims)) * inverse_deviation;
  const auto of_input = [&] {
    const Value gradient = scale_and_shift(call.operand("grad_out", x.dtype()), call.optional_tensor("weight"), {});
    return through_normalisation(gradient, unit, inverse_deviation, dims);
  };
  return all_gradients(call, of_input, unit, dims_from(0, dims.front()));
}

Results batch_norm_gradients(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  const Dims dims = all_but_channels(x);
  const bool trains = call.flag("train");
  const Value inverse_deviation = trains ? statistic(call, "save_invstd", x, dims)
                                         : 1 / sqrt(statistic(call, "running_var", x, dims) + call.real("eps"));
  const Value unit = (x - statistic(call, trains ? "save_mean" : "running_mean", x, dims)) * inverse_deviation;
  const auto of_input = [&] {
    // The weight is the same all over a channel, so it can come last and the sums are those of the other gradients.
    const Value factor = scale_and_shift(inverse_deviation, by_channel(call, "weight", x), {});
    const Value gradient = call.operand("grad_out", x.dtype());
    return trains ? through_normalisation(gradient, unit, factor, dims) : gradient * factor;
  };
  return all_gradients(call, of_input, unit, dims);
}

Results group_norm_gradients(OpCall& call) {
  const Value x = floating(call.tensor("input"));
  const Value grouped = split_dim(x, 1, call.integer("group"));
  const Dims dims = dims_from(2, grouped.rank());
  const Value inverse_deviation = statistic(call, "rstd", grouped, dims);
  const Value unit = (grouped - statistic(call, "mean", grouped, dims)) * inverse_deviation;
  const auto of_input = [&] {
    const Value gradient = scale_and_shift(call.operand("grad_out", x.dtype()), by_channel(call, "weight", x), {});
    return reshape(through_normalisation(reshape(gradient, grouped.shape()), unit, inverse_deviation, dims), x.shape());
  };
  return all_gradients(call, of_input, reshape(unit, x.shape()), all_but_channels(x));
}

}  // namespace

OpTable normalization_ops() {
  return {
      {"layer_norm", [](OpCall& c) { return layer_norm(c).output; }},
      {"native_layer_norm", layer_norm_with_statistics},
      {"rms_norm", rms_norm},
      {"batch_norm", [](OpCall& c) { return batch_norm(c).front(); }},
      {"native_batch_norm", batch_norm},
      {"instance_norm", instance_norm},
      {"group_norm", [](OpCall& c) { return group_norm(c, c.integer("num_groups")).front(); }},
      {"native_group_norm", [](OpCall& c) { return group_norm(c, c.integer("group")); }},
      {"native_layer_norm_backward", layer_norm_gradients},
      {"native_batch_norm_backward", batch_norm_gradients},
      {"native_group_norm_backward", group_norm_gradients},
  };
}

}  // namespace kiln::decompose
