#include <numbers>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

// The backward ops of activations. At a kink and at NaN, each takes the side that eager's kernel does.
namespace kiln::decompose {
namespace {

using Slope = std::function<Value(Value gradient, Value x, const OpCall&)>;

/// `name` is the op's input or result, whichever its derivative is written in.
Decomposition gradient_at(std::string_view name, const Slope& f) {
  return [=](OpCall& c) {
    return f(floating(c.operand("grad_output", c.result_dtype())), c.operand(name, c.result_dtype()), c);
  };
}

Value of_gelu(Value gradient, Value x, const OpCall& call) {
  const double root = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (call.text("approximate") != "tanh") {
    const Value cumulative = mul_add(apply(ScalarOp::Erf, x * (std::numbers::sqrt2 / 2)), 0.5, 0.5);
    return gradient * mul_add(x * (root / 2), apply(ScalarOp::Decay, x * x * -0.5), cumulative);
  }
  const Value inner = tanh(x * mul_add(x * x, root * 0.044715, root));
  const Value inner_slope = mul_add(x * x, 3 * root * 0.044715, root);
  return gradient * 0.5 * mul_add(x * (1 - inner * inner), inner_slope, inner + 1);
}

Value of_silu(Value gradient, Value x, const OpCall& /*call*/) {
  const Value gate = sigmoid(x);
  return gradient * gate * mul_add(x, 1 - gate, 1);
}

Value of_mish(Value gradient, Value x, const OpCall& /*call*/) {
  const Value gate = tanh(log1p(exp(x)));
  return gradient * mul_add(x * sigmoid(x), 1 - gate * gate, gate);
}

Value of_elu(Value gradient, Value x, const OpCall& call) {
  const double reach = call.real("alpha") * call.real("scale");
  const double rate = call.real("input_scale");
  const Value below = call.flag("is_result") ? (x + reach) * rate : exp(x * rate) * (reach * rate);
  return gradient * where(less_equal(x, 0), below, call.real("scale"));
}

Value of_softplus(Value gradient, Value x, const OpCall& call) {
  const Value scaled = x * call.real("beta");
  return where(less(call.real("threshold"), scaled), gradient, gradient * sigmoid(scaled));
}

Value of_hard_tanh(Value gradient, Value x, const OpCall& call) {
  const Value is_inside = less(call.operand("min_val", x.dtype()), x) & less(x, call.operand("max_val", x.dtype()));
  return where(is_inside, gradient, 0);
}

Value of_softmax(Value gradient, Value y, const OpCall& call) {
  support_only(y.rank() > 0);
  return y * (gradient - sum(gradient * y, {call.integer("dim")}));
}

Value of_log_softmax(Value gradient, Value y, const OpCall& call) {
  support_only(y.rank() > 0);
  return gradient - exp(y) * sum(gradient, {call.integer("dim")});
}

}  // namespace

OpTable activation_gradients() {
  using C = const OpCall&;
  const auto at_input = [](const Slope& f) { return gradient_at("self", f); };
  return {
      {"threshold_backward",
       at_input([](Value g, Value x, C c) { return where(less_equal(x, c.operand("threshold", x.dtype())), 0, g); })},
      {"leaky_relu_backward",
       at_input([](Value g, Value x, C c) { return where(less(0, x), g, g * c.real("negative_slope")); })},
      {"hardtanh_backward", at_input(of_hard_tanh)},
      {"hardsigmoid_backward", at_input([](Value g, Value x, C) { return where(less(abs(x), 3), g * (1.0 / 6), 0); })},
      {"hardswish_backward", at_input([](Value g, Value x, C) {
         return where(less_equal(x, -3), 0, where(less(x, 3), g * mul_add(x, 1.0 / 3, 0.5), g));
       })},
      {"gelu_backward", at_input(of_gelu)},
      {"silu_backward", at_input(of_silu)},
      {"mish_backward", at_input(of_mish)},
      {"softplus_backward", at_input(of_softplus)},
      {"log_sigmoid_backward", at_input([](Value g, Value x, C) { return g * sigmoid(-x); })},
      {"elu_backward", gradient_at("self_or_result", of_elu)},
      {"tanh_backward", gradient_at("output", [](Value g, Value y, C) { return g * (1 - y * y); })},
      {"sigmoid_backward", gradient_at("output", [](Value g, Value y, C) { return g * (1 - y) * y; })},
      {"_softmax_backward_data", gradient_at("output", of_softmax)},
      {"_log_softmax_backward_data", gradient_at("output", of_log_softmax)},
  };
}

}  // namespace kiln::decompose
