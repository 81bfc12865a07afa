#include "compiler/ir/scalar_op.h"

#include <array>

namespace kiln::ir {
namespace {

using enum ScalarOp;

constexpr ScalarOpTraits comparison(ScalarOp op, std::string_view name) { return {op, name, 2, 1, DType::Bool}; }

constexpr ScalarOpTraits dot(ScalarOp op, std::string_view name, int arity, DType gives, int products) {
  return {.op = op, .name = name, .arity = arity, .cost = arity - 1, .gives = gives, .products = products};
}

constexpr ScalarOpTraits library(ScalarOp op, std::string_view name, int arity = 1, int cost = 40,
                                 std::string_view sleef_suffix = "_u10") {
  return {op, name, arity, cost, std::nullopt, true, sleef_suffix};
}

constexpr auto kScalarOps = std::to_array<ScalarOpTraits>({
    {Cast, "cast", 1},
    {LooseCast, "loose_cast", 1},
    {Bits, "bits", 1, 0},
    {Select, "select", 3},
    {Add, "add", 2},
    {Sub, "sub", 2},
    {Mul, "mul", 2},
    {Div, "div", 2, 6},
    {Rem, "rem", 2, 20},
    {MulAdd, "mul_add", 3},
    {Min, "min", 2},
    {Max, "max", 2},
    {Larger, "larger", 2},
    {Neg, "neg", 1},
    {Abs, "abs", 1},
    {CopySign, "copysign", 2},
    {Sqrt, "sqrt", 1, 8},
    {Floor, "floor", 1},
    {Ceil, "ceil", 1},
    {Trunc, "trunc", 1},
    {Round, "round", 1},
    comparison(Equal, "equal"),
    comparison(NotEqual, "not_equal"),
    comparison(Less, "less"),
    comparison(LessEqual, "less_equal"),
    {And, "and", 2},
    {Or, "or", 2},
    {Xor, "xor", 2},
    {Not, "not", 1},
    {ShiftLeft, "shift_left", 2},
    {ShiftRight, "shift_right", 2},
    library(Exp, "exp", 1, 12),
    library(Decay, "decay", 1, 10),
    library(Log, "log", 1, 20),
    library(Tanh, "tanh", 1, 16),
    library(Erf, "erf", 1, 16),
    library(Erfc, "erfc", 1, 40, "_u15"),
    library(Exp2, "exp2"),
    library(Expm1, "expm1"),
    library(Log2, "log2"),
    library(Log10, "log10"),
    library(Log1p, "log1p"),
    library(Sin, "sin", 1, 40, "_u35"),
    library(Cos, "cos", 1, 40, "_u35"),
    library(Tan, "tan"),
    library(Asin, "asin"),
    library(Acos, "acos"),
    library(Atan, "atan"),
    library(Sinh, "sinh"),
    library(Cosh, "cosh"),
    library(Asinh, "asinh"),
    library(Acosh, "acosh"),
    library(Atanh, "atanh"),
    library(Lgamma, "lgamma"),
    library(Pow, "pow", 2, 80),
    library(Atan2, "atan2", 2),
    library(Hypot, "hypot", 2, 40, "_u05"),
    library(Fmod, "fmod", 2, 40, ""),
    library(NextAfter, "nextafter", 2, 40, ""),
    dot(DotBytes, "dot_bytes", 2, DType::Int32, 4),
    dot(DotCentredBytes, "dot_centred_bytes", 2, DType::Int32, 4),
    dot(DotSignedBytes, "dot_signed_bytes", 2, DType::Int32, 4),
    dot(DotNibbles, "dot_nibbles", 3, DType::Int32, 8),
    dot(DotPairs, "dot_pairs", 2, DType::Float32, 2),
    dot(DotWidePairs, "dot_wide_pairs", 3, DType::Float32, 2),
});

constexpr bool rows_follow_the_enum() {
  for (std::size_t i = 0; i < kScalarOps.size(); ++i) {
    if (static_cast<std::size_t>(kScalarOps[i].op) != i) return false;
  }
  return true;
}
static_assert(rows_follow_the_enum());

}  // namespace

const ScalarOpTraits& traits(ScalarOp op) { return kScalarOps.at(static_cast<std::size_t>(op)); }

}  // namespace kiln::ir
