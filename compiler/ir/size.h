#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "compiler/ir/expression.h"

namespace kiln::ir {

struct Polynomial;

/// An integer that is a constant, or a formula in a trace's symbols. The compiler has one path for both.
///
/// Whatever the compiler learns of a formula by asking, as with `<`, is answered for the recorded run and noted as an
/// assumption. A plan serves just the sizes at which all its assumptions hold, so no branch on a size can be wrong.
class Size {
 public:
  constexpr Size() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): `size + 1` is the point.
  constexpr Size(std::integral auto value) : example_(static_cast<std::int64_t>(value)) {}
  constexpr Size(std::int64_t example, const Polynomial* formula) : example_(example), formula_(formula) {}

  [[nodiscard]] bool is_constant() const { return formula_ == nullptr; }
  [[nodiscard]] const Polynomial* formula() const { return formula_; }
  /// Its value in the recorded run.
  [[nodiscard]] std::int64_t example() const { return example_; }
  /// Values to tune for, and about the lowest to expect. They may decide speed, never results.
  [[nodiscard]] std::int64_t typical() const;
  [[nodiscard]] std::int64_t smallest() const;
  /// Its value, for code that needs a plain number. A formula throws `NeedsFixedSymbols`.
  [[nodiscard]] std::int64_t fixed() const { return is_constant() ? example_ : demand_fixed(); }

  /// Whether the two are the same at all sizes. So `!=` only says that they may differ.
  bool operator==(const Size&) const = default;

 private:
  [[noreturn]] std::int64_t demand_fixed() const;

  std::int64_t example_ = 0;
  const Polynomial* formula_ = nullptr;
};

using Sizes = std::vector<Size>;

/// Compiling must start again with these symbols as constants.
struct NeedsFixedSymbols : std::exception {
  std::vector<std::int32_t> symbols;
};

/// `kind` has two operands, of which at least one is a formula or `kind` is a division.
Size combine(Expression::Kind kind, Size a, Size b);

inline Size operator+(Size a, Size b) {
  return a.is_constant() && b.is_constant() ? a.example() + b.example() : combine(Expression::Kind::Add, a, b);
}
inline Size operator-(Size a, Size b) {
  return a.is_constant() && b.is_constant() ? a.example() - b.example() : combine(Expression::Kind::Subtract, a, b);
}
inline Size operator*(Size a, Size b) {
  return a.is_constant() && b.is_constant() ? a.example() * b.example() : combine(Expression::Kind::Multiply, a, b);
}
/// Rounds down.
inline Size operator/(Size a, Size b) { return combine(Expression::Kind::FloorDivide, a, b); }
inline Size operator%(Size a, Size b) { return a - a / b * b; }
inline Size operator-(Size a) { return 0 - a; }
inline Size& operator+=(Size& a, Size b) { return a = a + b; }
inline Size& operator-=(Size& a, Size b) { return a = a - b; }
inline Size& operator*=(Size& a, Size b) { return a = a * b; }
inline Size& operator/=(Size& a, Size b) { return a = a / b; }

Size min(Size a, Size b);
Size max(Size a, Size b);
inline Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
inline Size round_up(Size a, Size multiple) { return ceil_div(a, multiple) * multiple; }

/// A quotient and a rest with `a == quotient * b + rest`, for a positive `b`, found without a formula that divides. The
/// rest has `a`'s sign, and is 0 where `b` is a factor of `a`.
std::pair<Size, Size> split(Size a, Size b);

/// Notes that `size` is not negative, as it is not in the recorded run.
void assume_not_negative(Size size);

inline bool operator<=(Size a, Size b) {
  const bool holds = a.example() <= b.example();
  if (!a.is_constant() || !b.is_constant()) assume_not_negative(holds ? b - a : a - b - 1);
  return holds;
}
inline bool operator>=(Size a, Size b) { return b <= a; }
inline bool operator<(Size a, Size b) { return !(b <= a); }
inline bool operator>(Size a, Size b) { return !(a <= b); }
inline Size abs(Size a) { return a < 0 ? -a : a; }

/// For shortcuts: whether `a <= b` at a spread of sizes, and then assumed. False assumes nothing and tells nothing.
bool generally_at_most(Size a, Size b);

/// Whether the two are equal in the recorded run, and then assumed to be.
bool agree(Size a, Size b);
bool agree(const Sizes& a, const Sizes& b);

/// An order for sorted containers, which says nothing of values.
bool sorts_before(Size a, Size b);

std::string to_text(Size size);

}  // namespace kiln::ir
