#include <cmath>
#include <limits>

#include "tests/compiler/agreement.h"

namespace kiln::testing {
namespace {

using X = const at::Tensor&;
using DTypes = std::vector<at::ScalarType>;

const DTypes kFloats{at::kFloat, at::kDouble};
const DTypes kIntegers{at::kLong, at::kInt, at::kChar, at::kByte};
const DTypes kBits{at::kLong, at::kShort, at::kByte, at::kBool};
const DTypes kNumbers{at::kFloat, at::kDouble, at::kLong, at::kInt, at::kByte};
const DTypes kEveryKind{at::kFloat, at::kDouble, at::kLong, at::kShort, at::kByte, at::kBool};

struct PointwiseRow {
  const char* name;
  const DTypes& dtypes;
  at::Tensor (*op)(X a, X b);
};

at::Tensor nonzero_divisor(X b) { return b.is_floating_point() ? b : b.masked_fill(b == 0, 3); }

const PointwiseRow kPointwiseRows[] = {
    {"add", kEveryKind, [](X a, X b) { return a + b; }},
    {"sub", kNumbers, [](X a, X b) { return a.sub(b, 2); }},
    {"rsub", kNumbers, [](X a, X) { return at::rsub(a, 3); }},
    {"mul", kEveryKind, [](X a, X b) { return a * b; }},
    {"div", kEveryKind, [](X a, X b) { return a / b; }},
    {"div_trunc", kFloats, [](X a, X b) { return a.div(b, "trunc"); }},
    {"floor_divide", kNumbers, [](X a, X b) { return a.floor_divide(nonzero_divisor(b)); }},
    {"remainder", kNumbers, [](X a, X b) { return a.remainder(nonzero_divisor(b)); }},
    {"fmod", kNumbers, [](X a, X b) { return a.fmod(nonzero_divisor(b)); }},
    {"pow", kFloats, [](X a, X b) { return a.pow(b); }},
    {"cube", kNumbers, [](X a, X) { return a.pow(3); }},
    {"pow_half", kFloats, [](X a, X) { return a.pow(-0.5); }},
    {"addcmul", kNumbers, [](X a, X b) { return a.addcmul(a, b, 2); }},
    {"addcdiv", kFloats, [](X a, X b) { return a.addcdiv(a, b, 2); }},
    {"lerp", kFloats, [](X a, X b) { return a.lerp(b, 0.75); }},
    {"maximum", kEveryKind, [](X a, X b) { return a.maximum(b); }},
    {"minimum", kEveryKind, [](X a, X b) { return a.minimum(b); }},
    {"fmax", kNumbers, [](X a, X b) { return a.fmax(b); }},
    {"fmin", kNumbers, [](X a, X b) { return a.fmin(b); }},
    {"clamp", kNumbers, [](X a, X) { return a.clamp(0, 3); }},
    {"clamp_by_tensors", kNumbers, [](X a, X b) { return a.clamp(b, b + 2); }},
    {"where", kEveryKind, [](X a, X b) { return at::where(a > b, a, b); }},
    {"masked_fill", kEveryKind, [](X a, X b) { return a.masked_fill(b > 0, 1); }},
    {"nan_to_num", kFloats, [](X a, X) { return a.nan_to_num(2); }},
    {"heaviside", kNumbers, [](X a, X b) { return a.heaviside(b); }},
    {"neg", kNumbers, [](X a, X) { return -a; }},
    {"abs", kNumbers, [](X a, X) { return a.abs(); }},
    {"sign", kEveryKind, [](X a, X) { return a.sign(); }},
    {"signbit", kNumbers, [](X a, X) { return a.signbit(); }},
    {"copysign", kFloats, [](X a, X b) { return a.copysign(b); }},
    {"floor", kFloats, [](X a, X) { return a.floor(); }},
    {"ceil", kFloats, [](X a, X) { return a.ceil(); }},
    {"round", kFloats, [](X a, X) { return a.round(); }},
    {"frac", kFloats, [](X a, X) { return a.frac(); }},
    {"sqrt", kNumbers, [](X a, X) { return a.sqrt(); }},
    {"rsqrt", kFloats, [](X a, X) { return a.rsqrt(); }},
    {"reciprocal", kFloats, [](X a, X) { return a.reciprocal(); }},
    {"exp", kEveryKind, [](X a, X) { return a.exp(); }},
    {"expm1", kFloats, [](X a, X) { return a.expm1(); }},
    {"exp2", kFloats, [](X a, X) { return a.exp2(); }},
    {"log", kFloats, [](X a, X) { return a.log(); }},
    {"log1p", kFloats, [](X a, X) { return a.log1p(); }},
    {"log2_log10", kFloats, [](X a, X) { return a.log2() + a.log10(); }},
    {"logit", kFloats, [](X a, X) { return a.logit(1e-3); }},
    {"logaddexp", kFloats, [](X a, X b) { return a.logaddexp(b); }},
    {"xlogy", kFloats, [](X a, X b) { return a.xlogy(b); }},
    {"tanh", kFloats, [](X a, X) { return a.tanh(); }},
    {"erf", kFloats, [](X a, X) { return a.erf(); }},
    {"erfc", kFloats, [](X a, X) { return a.erfc(); }},
    {"lgamma", kFloats, [](X a, X) { return a.lgamma(); }},
    {"sigmoid", kFloats, [](X a, X) { return a.sigmoid(); }},
    {"sin_cos", kFloats, [](X a, X b) { return a.sin() * b.cos(); }},
    {"tan_atan", kFloats, [](X a, X b) { return a.tan() * b.atan(); }},
    {"asin_acos", kFloats, [](X a, X b) { return a.asin() * b.acos(); }},
    {"sinh_cosh", kFloats, [](X a, X b) { return a.sinh() * b.cosh(); }},
    {"atan2", kFloats, [](X a, X b) { return a.atan2(b); }},
    {"hypot", kFloats, [](X a, X b) { return a.hypot(b); }},
    {"relu", kNumbers, [](X a, X) { return a.relu(); }},
    {"hardtanh", kFloats, [](X a, X) { return at::hardtanh(a, 0, 2); }},
    {"leaky_relu", kFloats, [](X a, X) { return at::leaky_relu(a, 0.2); }},
    {"threshold", kNumbers, [](X a, X) { return at::threshold(a, 1, 7); }},
    {"elu", kFloats, [](X a, X) { return at::elu(a, 2); }},
    {"gelu", kFloats, [](X a, X) { return at::gelu(a.clamp(-1e4, 1e4)); }},
    {"gelu_tanh", kFloats, [](X a, X) { return at::gelu(a, "tanh"); }},
    {"silu", kFloats, [](X a, X) { return at::silu(a); }},
    {"mish", kFloats, [](X a, X) { return at::mish(a); }},
    {"softplus", kFloats, [](X a, X) { return at::softplus(a); }},
    {"softshrink", kFloats, [](X a, X) { return at::softshrink(a); }},
    {"hardshrink", kFloats, [](X a, X) { return at::hardshrink(a); }},
    {"hardsigmoid", kFloats, [](X a, X) { return at::hardsigmoid(a); }},
    {"hardswish", kFloats, [](X a, X) { return at::hardswish(a); }},
    {"log_sigmoid", kFloats, [](X a, X) { return at::log_sigmoid(a); }},
    {"eq", kEveryKind, [](X a, X b) { return a == b; }},
    {"ne", kEveryKind, [](X a, X b) { return a != b; }},
    {"lt", kEveryKind, [](X a, X b) { return a < b; }},
    {"ge", kEveryKind, [](X a, X b) { return a >= b; }},
    {"isclose", kFloats, [](X a, X b) { return a.isclose(b, 0.5, 0.125, true); }},
    {"isnan_isinf", kFloats, [](X a, X b) { return a.isnan() ^ b.isinf(); }},
    {"isfinite", kNumbers, [](X a, X) { return a.isfinite(); }},
    {"logical", kEveryKind, [](X a, X b) { return a.logical_and(b).logical_xor(a.logical_not()); }},
    {"bitwise", kBits, [](X a, X b) { return (a & b) ^ (~a | b); }},
    {"shift_left", kIntegers, [](X a, X b) { return a.bitwise_left_shift(b); }},
    {"shift_right", kIntegers, [](X a, X b) { return a.bitwise_right_shift(b); }},
    {"to_float", kEveryKind, [](X a, X) { return a.to(at::kFloat, false, true); }},
    {"to_bool", kNumbers, [](X a, X) { return a.to(at::kBool); }},
    {"to_long", kFloats, [](X a, X) { return a.nan_to_num().clamp(-1e18, 1e18).to(at::kLong); }},
    {"to_byte", kFloats, [](X a, X) { return a.nan_to_num().clamp(0, 255).to(at::kByte); }},
};

at::Tensor edge_values(at::ScalarType dtype) {
  constexpr double kInf = std::numeric_limits<double>::infinity();
  if (at::isFloatingType(dtype)) {
    return torch::tensor({std::nan(""), kInf, -kInf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, 60.0, -1e5}, dtype);
  }
  // Cut down to a narrower type, the large ones are its highest and lowest.
  const int bits = 8 * static_cast<int>(c10::elementSize(dtype));
  const auto highest = static_cast<std::int64_t>((std::uint64_t{1} << (bits - 1)) - 1);
  return torch::tensor(std::vector<std::int64_t>{0, 1, -2, 2, 3, -3, 7, 8, 31, 64, -100, highest, -highest - 1})
      .to(dtype);
}

/// Every pair of edge values. There are 169, so that no vector width divides them.
Tensors edge_pairs(at::ScalarType dtype) {
  const at::Tensor values = edge_values(dtype);
  return {values.repeat_interleave(values.numel()), values.repeat(values.numel())};
}

KILN_TEST_ON_EACH_CPU(Pointwise);

TEST_P(Pointwise, EachOpAgreesOnOrdinaryAndEdgeValuesInTheVectorBodyAndTheTail) {
  for (const PointwiseRow& row : kPointwiseRows) {
    for (const at::ScalarType dtype : row.dtypes) {
      SCOPED_TRACE(std::string(row.name) + " of " + c10::toString(dtype));
      const Tensors pairs = edge_pairs(dtype);
      Generated fast([&](const Tensors& x) { return Tensors{row.op(x[0], x[1])}; }, renewed(pairs));
      fast.expect_as_eager(renewed(pairs));
      // These shifts bring each of the first five edge values to the last element, in each operand.
      for (const std::int64_t shift : {0, -1, -15, -29, -43, -57, -6, -66})
        fast.expect_as_eager({pairs[0].roll(shift), pairs[1].roll(shift)});
    }
  }
}

TEST_P(Pointwise, ZerosKeepTheSignThatEagerGivesThem) {
  const Function signs = [](const Tensors& x) {
    Tensors results{x[0].relu(),  x[0].clamp(0, 1),    x[0].clamp(-1, 0), x[0].maximum(x[1]), x[0].minimum(-x[1]),
                    -x[0],        x[0].abs(),          x[0] + 0,          x[0] * 1,           x[0].sqrt(),
                    x[0].round(), x[0].floor_divide(2)};
    for (at::Tensor& result : results) result = result.signbit();
    return results;
  };
  // On Arm, eager's own relu gives one sign in whole vectors and the other in the elements after them.
  const at::Tensor zeros = torch::tensor({0.0, -0.0, -0.0}).repeat(platform::kIsArm ? 16 : 13);
  Generated(signs, renewed({zeros, zeros})).expect_as_eager({zeros, -torch::ones_like(zeros)});
}

TEST_P(Pointwise, AFlooredQuotientThatOverflowsIsInfinite) {
  const Tensors inputs{torch::tensor({1e30, -1e30}).repeat(16), torch::full({32}, 1e-30)};
  Generated([](const Tensors& x) { return Tensors{x[0].floor_divide(x[1])}; }, renewed(inputs)).expect_as_eager(inputs);
}

TEST_P(Pointwise, EverySizeAroundTheVectorWidthsAgrees) {
  for (const std::int64_t size : {1, 2, 7, 15, 16, 17, 63, 64, 65, 129, 100'003}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kByte}) {
      SCOPED_TRACE(std::to_string(size) + " of " + c10::toString(dtype));
      expect_generated_as_eager([](const Tensors& x) { return Tensors{at::where(x[0] > x[1], x[0] * x[1], x[1] + 1)}; },
                                {random_tensor({size}, dtype), random_tensor({size}, dtype)});
    }
  }
}

TEST_P(Pointwise, OperandsOfAnyLayoutBroadcastAndTheResultHasEagersStrides) {
  for (const at::ScalarType dtype : {at::kFloat, at::kLong, at::kBool}) {
    const auto make = [&](at::IntArrayRef sizes) { return random_tensor(sizes, dtype); };
    const Tensors layouts{make({3, 17, 33}),
                          make({33, 17, 3}).permute({2, 1, 0}),
                          make({3, 33, 17}).transpose(1, 2),
                          make({3, 17, 66}).slice(2, 1, 66, 2),
                          make({3, 17, 33, 7}).select(3, 2),
                          make({5, 20, 40}).slice(0, 1, 4).slice(1, 2, 19).slice(2, 3, 36),
                          make({17, 1}).expand({3, 17, 33}),
                          make({49}).unfold(0, 33, 1),
                          make({3, 1, 1}),
                          make({33}),
                          make({})};
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      SCOPED_TRACE("layout " + std::to_string(i) + " of " + c10::toString(dtype));
      expect_generated_as_eager([](const Tensors& x) { return Tensors{x[0] * x[1] + x[2]}; },
                                renewed({layouts[i], layouts[(i + 1) % layouts.size()], layouts[(i * 3) % 7]}));
    }
  }
}

TEST_P(Pointwise, MixedDtypesPromoteAsInEager) {
  const DTypes dtypes{at::kFloat, at::kDouble, at::kLong, at::kInt, at::kShort, at::kChar, at::kByte, at::kBool};
  for (const at::ScalarType first : dtypes) {
    SCOPED_TRACE(c10::toString(first));
    Tensors inputs{random_tensor({19}, first)};
    for (const at::ScalarType second : dtypes) inputs.push_back(random_tensor({19}, second));
    expect_generated_as_eager(
        [](const Tensors& x) {
          Tensors results{x[0] * 2.5, x[0] + 3, x[0] < 0.5};
          // A tensor without dimensions promotes by another rule.
          for (std::size_t i = 1; i < x.size(); ++i)
            results.push_back(x[0] * x[i] + (x[0] > x[i][0]) + (x[0] + x[i][1]));
          return results;
        },
        inputs);
  }
}

TEST_P(Pointwise, WritesThroughViewsReachTheArgumentsAndTheirAliases) {
  const Function write = [](const Tensors& x) {
    x[0].slice(1, 1, 33, 3).mul_(2);
    const at::Tensor sum = x[0] + x[1];
    sum.t()[4].copy_(x[0].select(1, 7));
    x[1].add_(sum[16]);
    return Tensors{sum, sum.diagonal(), x[0].t()};
  };
  const Tensors inputs{random_tensor({17, 33}), random_tensor({33})};
  const Tensors copies{inputs[0].clone(), inputs[1].clone()};
  expect_agreement(Generated(write, renewed(inputs))(inputs), write(copies), 0);
  expect_agreement(inputs, copies, 0);
}

}  // namespace
}  // namespace kiln::testing
