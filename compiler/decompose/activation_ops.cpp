#include <numbers>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

Decomposition activation(const std::function<Value(Value, const OpCall&)>& f) {
  return [f](OpCall& c) { return f(floating(c.self()), c); };
}

Value gelu_as_asked(Value x, const OpCall& call) {
  if (call.text("approximate") != "tanh") return gelu(x);
  const double root = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * 0.5 * (tanh(x * mul_add(x * x, root * 0.044715, root)) + 1);
}

Value elu(Value x, double alpha, double scale, double input_scale) {
  return where(less(0, x), x * scale, apply(ScalarOp::Expm1, x * input_scale) * (alpha * scale));
}

Value softplus(Value x, const OpCall& call) {
  const Value scaled = x * call.real("beta");
  return where(less(call.real("threshold"), scaled), x, log1p(exp(scaled)) / call.real("beta"));
}

Value soft_shrink(Value x, const OpCall& call) {
  const double lambda = call.real("lambd");
  return where(less(lambda, x), x - lambda, where(less(x, -lambda), x + lambda, x * 0));
}

Value prelu(Value x, const OpCall& call) {
  Sizes by_channel(x.shape().size(), 1);
  if (x.rank() > 1) by_channel[1] = call.tensor("weight").count();
  return where(less(0, x), x, x * reshape(call.operand("weight", x.dtype()), by_channel));
}

Value gated(Value x, const OpCall& call) {
  const std::int64_t dim = call.integer("dim");
  const Size half = x.size(dim) / 2;
  return slice(x, dim, 0, half) * sigmoid(slice(x, dim, half, half));
}

Results hard_tanh(OpCall& call) {
  const Value x = call.self();
  return clamp(x, call.operand("min_val", x.dtype()), call.operand("max_val", x.dtype()));
}

Results threshold(OpCall& call) {
  const Value x = call.self();
  return where(less_equal(x, call.operand("threshold", x.dtype())), call.operand("value", x.dtype()), x);
}

}  // namespace

OpTable activation_ops() {
  using C = const OpCall&;
  return {
      {"relu", [](OpCall& c) { return relu(c.self()); }},
      {"relu6", [](OpCall& c) { return clamp(c.self(), 0, 6); }},
      {"hardtanh", hard_tanh},
      {"threshold", threshold},
      {"gelu", activation(gelu_as_asked)},
      {"silu", activation([](Value x, C) { return x / (1 + exp(-x)); })},
      {"mish", activation([](Value x, C) { return x * tanh(log1p(exp(x))); })},
      {"hardsigmoid", activation([](Value x, C) { return clamp(x + 3, 0, 6) * (1.0 / 6); })},
      {"hardswish", activation([](Value x, C) { return x * clamp(x + 3, 0, 6) * (1.0 / 6); })},
      {"leaky_relu", activation([](Value x, C c) { return where(less(0, x), x, x * c.real("negative_slope")); })},
      {"elu", activation([](Value x, C c) { return elu(x, c.real("alpha"), c.real("scale"), c.real("input_scale")); })},
      {"selu", activation([](Value x, C) { return elu(x, 1.6732632423543772, 1.0507009873554805, 1); })},
      {"celu", activation([](Value x, C c) { return elu(x, c.real("alpha"), 1, 1 / c.real("alpha")); })},
      {"softplus", activation(softplus)},
      {"softshrink", activation(soft_shrink)},
      {"hardshrink", activation([](Value x, C c) {
         const Value limit = cast(cast(constant(x.graph(), c.real("lambd"), x.dtype()), c.stored_dtype()), x.dtype());
         return where(less_equal(abs(x), limit), 0, x);
       })},
      {"log_sigmoid", activation([](Value x, C) { return log_sigmoid(x); })},
      {"prelu", activation(prelu)},
      {"glu", activation(gated)},
  };
}

}  // namespace kiln::decompose
