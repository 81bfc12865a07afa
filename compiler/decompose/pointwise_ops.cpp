#include <cfloat>
#include <numbers>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

using enum ScalarOp;
using Unary = std::function<Value(Value)>;
using Binary = std::function<Value(Value, Value)>;

Unary of_one(ScalarOp op) {
  return [op](Value x) { return apply(op, x); };
}
Binary of_two(ScalarOp op) {
  return [op](Value a, Value b) { return pointwise(op, {a, b}); };
}

/// Eager computes these in floating point, whatever the operands are.
DType float_dtype(const OpCall& call) {
  const DType promoted = call.promoted({"self", "other"});
  const DType dtype = is_float(promoted) ? promoted : call.result_dtype();
  support_only(is_float(dtype));
  return dtype;
}

Decomposition unary(const Unary& f) {
  return [f](OpCall& c) { return f(c.self()); };
}
Decomposition float_unary(const Unary& f) {
  return [f](OpCall& c) { return f(c.operand("self", float_dtype(c))); };
}
Decomposition float_unary(ScalarOp op) { return float_unary(of_one(op)); }

Decomposition binary(const Binary& f) {
  return [f](OpCall& c) {
    const DType common = c.common_dtype({"self", "other"});
    const auto operand = [&](std::string_view name) {
      const Value x = c.operand(name, widened(common));
      // Eager rounds a number before it compares it with halves.
      return is_half(c.stored_dtype()) ? x : cast(cast(x, common), x.dtype());
    };
    return f(operand("self"), operand("other"));
  };
}
Decomposition binary(ScalarOp op) { return binary(of_two(op)); }
Decomposition float_binary(const Binary& f) {
  return [f](OpCall& c) { return f(c.operand("self", float_dtype(c)), c.operand("other", float_dtype(c))); };
}
/// For an op whose result depends on the spacing or the range of its dtype.
Decomposition unless_half(const Decomposition& op) {
  return [op](OpCall& c) {
    support_only(!is_half(c.common_dtype({"self", "other"})));
    return op(c);
  };
}
/// The operands take their common dtype first, in which one without dimensions can wrap or round to 0.
Decomposition logical(ScalarOp op) {
  return binary([op](Value a, Value b) { return pointwise(op, {cast(a, DType::Bool), cast(b, DType::Bool)}); });
}

/// A test that is false for every integer.
Decomposition float_test(const Unary& f) {
  return unary([f](Value x) { return is_float(x.dtype()) ? f(x) : like(x, 0.0); });
}

bool is_one(const OpCall& call, std::string_view factor) {
  return !call.has(factor) || (!call.is_parameter(factor) && call.real(factor) == 1);
}

Value scaled(const OpCall& call, std::string_view factor, Value x) {
  return is_one(call, factor) ? x : x * call.operand(factor, x.dtype());
}

Decomposition with_alpha(ScalarOp op, std::string_view first, std::string_view second) {
  return [=](OpCall& c) {
    const DType dtype = c.promoted({first, second});
    if (is_float(dtype) && !is_one(c, "alpha")) {
      // Eager rounds once here. A second rounding shows where the sum is cut to an integer, as an image's pixels are.
      const Value alpha = c.operand("alpha", dtype);
      return mul_add(op == Sub ? -alpha : alpha, c.operand(second, dtype), c.operand(first, dtype));
    }
    return pointwise(op, {c.operand(first, dtype), scaled(c, "alpha", c.operand(second, dtype))});
  };
}

Value sign(Value x) { return x.dtype() == DType::Bool ? x : cast(less(0, x), x.dtype()) - cast(less(x, 0), x.dtype()); }

/// Whether a division that rounded towards zero, and left `rest`, rounded up.
Value rounded_up(Value rest, Value divisor) { return not_equal(rest, 0) & not_equal(less(rest, 0), less(divisor, 0)); }

Value truncated_rest(Value a, Value b) { return pointwise(is_float(a.dtype()) ? Fmod : Rem, {a, b}); }

Value floored_rest(Value a, Value b) {
  const Value rest = truncated_rest(a, b);
  return where(rounded_up(rest, b), rest + b, rest);
}

Value floored_quotient(Value a, Value b) {
  const Value rest = truncated_rest(a, b);
  const Value carry = cast(rounded_up(rest, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - carry;
  // Python's rule: the quotient agrees with the exact remainder, which floor(a / b) need not.
  const Value nearly = (a - rest) / b - carry;
  const Value below = apply(Floor, nearly);
  const Value quotient = where(less(0.5, nearly - below), below + 1, below);
  const Value is_unbounded = equal(b, 0) | (is_inf(a / b) & ~is_inf(a));
  return where(is_unbounded, a / b, where(equal(nearly, 0), pointwise(CopySign, {0, a / b}), quotient));
}

/// Eager raises an error on an integer division by zero.
Decomposition dividing(const Binary& f) {
  return [f](OpCall& c) {
    const DType dtype = c.promoted({"self", "other"});
    const Value divisor = c.operand("other", dtype);
    if (!is_float(dtype) && (c.is_tensor("other") || !divisor.node().is<ir::Constant>()))
      c.require(not_equal(divisor, 0));
    return f(c.operand("self", dtype), divisor);
  };
}

Results divide(OpCall& call) {
  if (!call.has("rounding_mode")) return float_binary(of_two(Div))(call);
  if (call.text("rounding_mode") == "floor") return dividing(floored_quotient)(call);
  return dividing([](Value a, Value b) { return apply(Trunc, a / b); })(call);
}

Results power(OpCall& call) {
  const Value x = call.operand("self", call.promoted({"self", "exponent"}));
  if (!call.is_tensor("exponent")) {
    const double exponent = call.real("exponent");
    if (exponent == 0) return like(x, 1.0);
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    if (exponent == 0.5) return sqrt(floating(x));
    if (exponent == -0.5) return 1 / sqrt(floating(x));
    if (exponent == -1) return 1 / floating(x);
    if (exponent == -2) return 1 / (floating(x) * x);
  }
  return pointwise(Pow, {floating(x), call.operand("exponent", x.dtype())});
}

Results clamp_between(OpCall& call) {
  Value x = call.operand("self", call.promoted({"self", "min", "max"}));
  if (call.has("min")) x = maximum(x, call.operand("min", x.dtype()));
  return call.has("max") ? minimum(x, call.operand("max", x.dtype())) : x;
}

Results interpolate(OpCall& call) {
  const Value start = floating(call.self());
  const Value end = call.operand("end", start.dtype());
  const Value weight = call.operand("weight", start.dtype());
  support_only(call.promoted({"self", "end", "weight"}) == start.dtype());
  // From the nearer end, so that both ends are exact.
  const Value near_start = less(abs(weight), 0.5);
  return mul_add(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

Decomposition add_combined(ScalarOp op) {
  return [op](OpCall& c) {
    const DType dtype = c.promoted({"self", "tensor1", "tensor2"});
    return c.operand("self", dtype) +
           pointwise(op, {scaled(c, "value", c.operand("tensor1", dtype)), c.operand("tensor2", dtype)});
  };
}

Results replace_non_finite(OpCall& call) {
  const Value x = call.self();
  if (!is_float(x.dtype())) return x;
  const auto given = [&](std::string_view name, double otherwise) {
    return call.has(name) ? call.real(name) : otherwise;
  };
  const double largest = x.dtype() == DType::Float32 ? FLT_MAX : DBL_MAX;
  const Value finite =
      where(equal(x, kInfinity), given("posinf", largest), where(equal(x, -kInfinity), given("neginf", -largest), x));
  return where(is_nan(x), given("nan", 0), finite);
}

Results choose(OpCall& call) {
  return where(call.operand("condition", DType::Bool), call.operand("self", call.result_dtype()),
               call.operand("other", call.result_dtype()));
}

Results fill_masked(OpCall& call) {
  const Value x = call.self();
  // Eager rejects a tensor's value that x's dtype cannot hold.
  support_only(!call.is_tensor("value") || call.tensor("value").dtype() == x.dtype());
  return where(call.operand("mask", DType::Bool), call.operand("value", x.dtype()), x);
}

Results round_to_even(OpCall& call) {
  support_only(!call.has("decimals"));
  return apply(Round, call.self());
}

Results logit(OpCall& call) {
  Value x = call.operand("self", float_dtype(call));
  if (call.has("eps") && call.real("eps") >= 0) {
    const Value epsilon = call.operand("eps", x.dtype());
    x = where(less(x, epsilon), epsilon, where(less(1 - epsilon, x), 1 - epsilon, x));
  }
  return log(x / (1 - x));
}

Decomposition times_logarithm(ScalarOp logarithm) {
  return float_binary(
      [logarithm](Value x, Value y) { return where(is_nan(y), y, where(equal(x, 0), 0, x * apply(logarithm, y))); });
}

/// The library's vector forms square their argument, and overflow. Far out, both functions are log(2x).
Unary inverse_hyperbolic(ScalarOp op) {
  return [op](Value x) {
    const Value size = op == Asinh ? abs(x) : x;
    return where(less(1e9, size), pointwise(CopySign, {log(size) + std::numbers::ln2, x}), apply(op, x));
  };
}

/// The library's vector forms overflow where exp does, too early. Far out, both functions are 2f(x/2)|f(x/2)|.
Unary hyperbolic(ScalarOp op) {
  return [op](Value x) {
    const Value is_far = less(88, abs(x));
    const Value y = apply(op, where(is_far, x * 0.5, x));
    return where(is_far, y * abs(y) * 2, y);
  };
}

Value log_add_exp(Value a, Value b) {
  return where(is_inf(a) & equal(a, b), a, maximum(a, b) + log1p(exp(-abs(a - b))));
}

Decomposition ignoring_nan(ScalarOp op) {
  return binary([op](Value a, Value b) { return where(is_nan(a), b, where(is_nan(b), a, pointwise(op, {a, b}))); });
}

Results is_close(OpCall& call) {
  const Value a = floating(call.self());
  const Value b = call.operand("other", a.dtype());
  const Value error = abs(a - b);
  const Value close =
      equal(a, b) | (less(error, kInfinity) & less_equal(error, abs(b * call.real("rtol")) + call.real("atol")));
  return call.flag("equal_nan") ? close | (is_nan(a) & is_nan(b)) : close;
}

Value sign_bit(Value x) { return less(is_float(x.dtype()) ? pointwise(CopySign, {1, x}) : x, 0); }

OpTable comparisons_and_logic() {
  return {
      {"eq", binary(Equal)},
      {"ne", binary(NotEqual)},
      {"lt", binary(Less)},
      {"le", binary(LessEqual)},
      {"gt", binary([](Value a, Value b) { return less(b, a); })},
      {"ge", binary([](Value a, Value b) { return less_equal(b, a); })},
      {"isclose", unless_half(is_close)},
      {"isnan", float_test(ir::is_nan)},
      {"isinf", float_test(ir::is_inf)},
      {"isposinf", float_test([](Value x) { return equal(x, kInfinity); })},
      {"isneginf", float_test([](Value x) { return equal(x, -kInfinity); })},
      {"isfinite", unary([](Value x) { return is_float(x.dtype()) ? less(abs(x), kInfinity) : like(x, 1.0); })},
      {"signbit", unary(sign_bit)},
      {"logical_and", logical(And)},
      {"logical_or", logical(Or)},
      {"logical_xor", logical(Xor)},
      {"logical_not", unary([](Value x) { return equal(x, 0); })},
      {"bitwise_and", binary(And)},
      {"bitwise_or", binary(Or)},
      {"bitwise_xor", binary(Xor)},
      {"bitwise_not", unary(of_one(Not))},
      {"bitwise_left_shift", binary(ShiftLeft)},
      {"bitwise_right_shift", binary(ShiftRight)},
  };
}

}  // namespace

OpTable pointwise_ops() {
  using std::numbers::pi;
  OpTable table{
      {"add", with_alpha(Add, "self", "other")},
      {"sub", with_alpha(Sub, "self", "other")},
      {"rsub", with_alpha(Sub, "other", "self")},
      {"mul", binary(Mul)},
      {"div", divide},
      {"floor_divide", dividing(floored_quotient)},
      {"remainder", unless_half(dividing(floored_rest))},
      {"fmod", unless_half(dividing(truncated_rest))},
      {"pow", power},
      {"square", [](OpCall& c) { return c.operand("self", c.result_dtype()) * c.operand("self", c.result_dtype()); }},
      {"addcmul", add_combined(Mul)},
      {"addcdiv", add_combined(Div)},
      {"lerp", interpolate},
      {"maximum", binary(Max)},
      {"minimum", binary(Min)},
      {"fmax", ignoring_nan(Max)},
      {"fmin", ignoring_nan(Min)},
      {"clamp", clamp_between},
      {"clamp_min", clamp_between},
      {"clamp_max", clamp_between},
      {"where", choose},
      {"masked_fill", fill_masked},
      {"nan_to_num", unless_half(replace_non_finite)},
      {"heaviside",
       [](OpCall& c) {
         return where(equal(c.self(), 0), c.tensor("values"), cast(less(0, c.self()), c.result_dtype()));
       }},

      {"neg", unary(of_one(Neg))},
      {"abs", unary(of_one(Abs))},
      {"sign", unary(sign)},
      {"floor", unary(of_one(Floor))},
      {"ceil", unary(of_one(Ceil))},
      {"trunc", unary(of_one(Trunc))},
      {"round", round_to_even},
      {"frac", float_unary([](Value x) { return x - apply(Trunc, x); })},
      {"sqrt", float_unary(Sqrt)},
      {"rsqrt", float_unary([](Value x) { return 1 / sqrt(x); })},
      {"reciprocal", float_unary([](Value x) { return 1 / x; })},
      {"sigmoid", float_unary(sigmoid)},
      {"logit", logit},
      {"deg2rad", float_unary([](Value x) { return x * (pi / 180); })},
      {"rad2deg", float_unary([](Value x) { return x * (180 / pi); })},
      {"sinc", float_unary([](Value x) { return where(equal(x, 0), 1, apply(Sin, x * pi) / (x * pi)); })},
      {"ndtr", float_unary([](Value x) { return (1 + apply(Erf, x * (std::numbers::sqrt2 / 2))) * 0.5; })},
      {"entr", float_unary([](Value x) { return where(less(x, 0), -kInfinity, where(equal(x, 0), 0, -x * log(x))); })},
      {"sinh", float_unary(hyperbolic(Sinh))},
      {"cosh", float_unary(hyperbolic(Cosh))},
      {"asinh", float_unary(inverse_hyperbolic(Asinh))},
      {"acosh", float_unary(inverse_hyperbolic(Acosh))},
      {"atan2", float_binary(of_two(Atan2))},
      {"hypot", float_binary(of_two(Hypot))},
      {"copysign", float_binary(of_two(CopySign))},
      {"nextafter", unless_half(float_binary(of_two(NextAfter)))},
      {"logaddexp", float_binary(log_add_exp)},
      {"xlogy", times_logarithm(Log)},
      {"xlog1py", times_logarithm(Log1p)},
  };
  table.merge(comparisons_and_logic());
  for (const ScalarOp op :
       {Exp, Log, Tanh, Erf, Erfc, Exp2, Expm1, Log2, Log10, Log1p, Sin, Cos, Tan, Asin, Acos, Atan, Atanh, Lgamma}) {
    table.emplace(ir::traits(op).name, float_unary(op));
  }
  add_aliases(table, {{"subtract", "sub"},
                      {"multiply", "mul"},
                      {"divide", "div"},
                      {"true_divide", "div"},
                      {"clip", "clamp"},
                      {"negative", "neg"},
                      {"absolute", "abs"},
                      {"sgn", "sign"},
                      {"fix", "trunc"},
                      {"expit", "sigmoid"},
                      {"gammaln", "lgamma"},
                      {"arcsin", "asin"},
                      {"arccos", "acos"},
                      {"arctan", "atan"},
                      {"arcsinh", "asinh"},
                      {"arccosh", "acosh"},
                      {"arctanh", "atanh"},
                      {"arctan2", "atan2"},
                      {"not_equal", "ne"},
                      {"less", "lt"},
                      {"less_equal", "le"},
                      {"greater", "gt"},
                      {"greater_equal", "ge"},
                      {"__and__", "bitwise_and"},
                      {"__iand__", "bitwise_and"},
                      {"__or__", "bitwise_or"},
                      {"__ior__", "bitwise_or"},
                      {"__xor__", "bitwise_xor"},
                      {"__ixor__", "bitwise_xor"},
                      {"__lshift__", "bitwise_left_shift"},
                      {"__ilshift__", "bitwise_left_shift"},
                      {"__rshift__", "bitwise_right_shift"},
                      {"__irshift__", "bitwise_right_shift"}});
  return table;
}

}  // namespace kiln::decompose
