#include "compiler/decompose/formulas.h"

#include <cmath>
#include <numbers>

namespace kiln::decompose {
namespace {

/// A longer sum of float32 accumulates in float64, so that its error does not grow with its length.
constexpr std::int64_t kLongestFloat32Sum = 32;

Size extent_of(Value x, const Dims& dims) {
  Size extent = 1;
  for (const std::int64_t d : dims) extent *= x.size(d);
  return extent;
}

Value wide_sum(Value x, const Dims& dims) {
  const bool widens = x.dtype() == DType::Float32 && !generally_at_most(extent_of(x, dims), kLongestFloat32Sum);
  return reduce(ScalarOp::Add, widens ? cast(x, DType::Float64) : x, dims);
}

}  // namespace

Value gelu(Value x) {
  const Value half = x * 0.5;
  return mul_add(half, apply(ScalarOp::Erf, x * (std::numbers::sqrt2 / 2)), half);
}

Value floating(Value x) {
  support_only(is_float(x.dtype()));
  return x;
}

Sizes batch_shape(Sizes batch, Size rows, Size columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Value sum(Value x, const Dims& dims) { return cast(wide_sum(x, dims), x.dtype()); }

Value mean(Value x, const Dims& dims) { return cast(wide_sum(floating(x), dims) / extent_of(x, dims), x.dtype()); }

Value centre_of(Value x, const Dims& dims) {
  if (x.dtype() == DType::Float32) return cast(mean(cast(x, DType::Float64), dims), x.dtype());
  Value first = floating(x);
  for (const std::int64_t d : dims) first = slice(first, d, 0, 1);
  return mean(x - first, dims) + first;
}

Value vector_norm(Value x, const Dims& dims, double order) {
  if (order == 0) return sum(cast(not_equal(x, 0), x.dtype()), dims);
  if (extent_of(x, dims) == 1) return abs(x);
  if (order == 1) return sum(abs(x), dims);
  if (order == 2) return sqrt(sum(x * x, dims));
  if (std::isinf(order)) return reduce(order > 0 ? ScalarOp::Max : ScalarOp::Min, abs(x), dims);
  return pointwise(ScalarOp::Pow, {sum(pointwise(ScalarOp::Pow, {abs(x), order}), dims), 1 / order});
}

// The peak passes over a NaN, which reaches the whole row through the sum all the same.
Value softmax(Value x, const Dims& dims) {
  const Value weights = exp(floating(x) - reduce(ScalarOp::Larger, x, dims));
  return weights * (1 / sum(weights, dims));
}

Value log_softmax(Value x, const Dims& dims) {
  const Value shifted = floating(x) - reduce(ScalarOp::Larger, x, dims);
  return shifted - log(sum(exp(shifted), dims));
}

Normalized normalize(Value x, const Dims& dims, double epsilon) {
  const Value centre = centre_of(x, dims);
  const Value centred = x - centre;
  const Value variance = mean(centred * centred, dims);
  const Value inverse_deviation = 1 / sqrt(variance + epsilon);
  return {centred * inverse_deviation, centre, inverse_deviation, variance};
}

Value scale_and_shift(Value x, std::optional<Value> weight, std::optional<Value> bias) {
  support_only(weight.value_or(x).dtype() == x.dtype() && bias.value_or(x).dtype() == x.dtype());
  if (weight && bias) return mul_add(x, *weight, *bias);
  if (weight) return x * *weight;
  return bias ? x + *bias : x;
}

ChannelAffine running_statistics(const OpCall& norm) {
  const Value centre = norm.tensor("running_mean");
  const Value variance = floating(norm.tensor("running_var"));
  support_only(centre.dtype() == variance.dtype());
  const Value factor =
      scale_and_shift(1 / sqrt(variance + norm.real("eps")), norm.optional_tensor("weight"), std::nullopt);
  return {factor, scale_and_shift(-centre, factor, norm.optional_tensor("bias"))};
}

Value matrix_product(Value a, Value b) {
  support_only(is_float(a.dtype()) && a.dtype() == b.dtype());
  if (a.rank() == 1) return select(matrix_product(unsqueeze(a, 0), b), b.rank() == 1 ? -1 : -2, 0);
  if (b.rank() == 1) return select(matrix_product(a, unsqueeze(b, 1)), -1, 0);

  const Size depth = a.size(-1);
  const Sizes batch =
      ir::broadcast_shapes({a.shape().begin(), a.shape().end() - 2}, {b.shape().begin(), b.shape().end() - 2});
  const Sizes result = batch_shape(batch, a.size(-2), b.size(-1));
  // Where all of a's matrices meet the same b, they are one tall matrix.
  if (b.count() == depth * b.size(-1)) {
    return reshape(matmul(reshape(a, {1, a.count() / depth, depth}), reshape(b, {1, depth, b.size(-1)})), result);
  }
  const auto stack = [&](Value x) {
    return reshape(broadcast_to(x, batch_shape(batch, x.size(-2), x.size(-1))),
                   {ir::count_of(batch), x.size(-2), x.size(-1)});
  };
  return reshape(matmul(stack(a), stack(b)), result);
}

Value linear(Value x, Value weight, std::optional<Value> bias) {
  return scale_and_shift(matrix_product(x, weight.rank() == 2 ? transpose(weight, 0, 1) : weight), std::nullopt, bias);
}

}  // namespace kiln::decompose
