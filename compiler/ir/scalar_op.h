#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "compiler/ir/dtype.h"

namespace kiln::ir {

/// What a kernel can do to one element. Operands have one dtype, but for `Select`'s condition and a dot's words.
/// None can trap: integer division by zero gives some value, and the graph guards against it apart.
enum class ScalarOp : std::uint8_t {
  Cast,
  /// A `Cast` between float32 and a half that is there only because eager stores each result. See `skip_roundings`.
  LooseCast,
  Bits,  ///< A float32's bits as an int32, or the reverse.
  Select,
  Add,
  Sub,
  Mul,
  Div,     ///< Integers round towards zero.
  Rem,     ///< Of integers, with the dividend's sign.
  MulAdd,  ///< Fused where the CPU can.
  Min,     ///< NaN if either is.
  Max,
  Larger,  ///< `a < b ? b : a`: one instruction, which passes over a NaN in `b`.
  Neg,
  Abs,
  CopySign,
  Sqrt,
  Floor,
  Ceil,
  Trunc,
  Round,  ///< Halves go to the even neighbour.
  Equal,
  NotEqual,
  Less,
  LessEqual,
  And,
  Or,
  Xor,
  Not,
  ShiftLeft,  ///< By a count outside the type's width, as if by the whole width.
  ShiftRight,
  Exp,
  Decay,  ///< `Exp` of what is not above 0. A result below the smallest normal number may be 0.
  Log,
  Tanh,
  Erf,
  Erfc,
  Exp2,
  Expm1,
  Log2,
  Log10,
  Log1p,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Asinh,
  Acosh,
  Atanh,
  Lgamma,
  Pow,
  Atan2,
  Hypot,
  Fmod,
  NextAfter,
  // The dots sum a few products. Their last operand is a word, an int32 that holds several weights. A byte of the other
  // operands is signed and not -128. Sums of integers are exact.
  DotBytes,         ///< Four bytes by the word's, which are unsigned.
  DotCentredBytes,  ///< The same, with 128 taken from each of the word's.
  DotSignedBytes,   ///< The same, where the word's are signed.
  DotNibbles,       ///< Four bytes by the low halves of the word's, and four more by their high halves.
  DotPairs,         ///< Two bfloat16s by the word's two. It may take denormal numbers for 0.
  DotWidePairs,     ///< The word's two bfloat16s, the low one first, each by a float32.
};

struct ScalarOpTraits {
  ScalarOp op;
  /// For a library function, its name in C.
  std::string_view name;
  int arity;
  /// Roughly, in simple vector instructions. Fusion weighs recomputing a value against storing it by this.
  int cost = 1;
  /// Where that is not its operands' dtype.
  std::optional<DType> gives = std::nullopt;
  /// A function of the math library, of floats only.
  bool library = false;
  /// What ends the name of its vector form in SLEEF, which LibTorch carries.
  std::string_view sleef_suffix = "_u10";
  /// For a dot, how many products it sums.
  int products = 0;
};

const ScalarOpTraits& traits(ScalarOp op);

}  // namespace kiln::ir
