#pragma once

#include <cstdint>
#include <string_view>

namespace kiln::ir {

/// What a kernel can do to one element. Operands have one dtype, but for `Select`'s condition. None can trap: integer
/// division by zero gives some value, and the graph guards against it apart.
enum class ScalarOp : std::uint8_t {
  Cast,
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
};

struct ScalarOpTraits {
  ScalarOp op;
  /// For a library function, its name in C.
  std::string_view name;
  int arity;
  /// Roughly, in simple vector instructions. Fusion weighs recomputing a value against storing it by this.
  int cost = 1;
  bool gives_bool = false;
  /// A function of the math library, of floats only.
  bool library = false;
  /// What ends the name of its vector form in SLEEF, which LibTorch carries.
  std::string_view sleef_suffix = "_u10";
};

const ScalarOpTraits& traits(ScalarOp op);

}  // namespace kiln::ir
