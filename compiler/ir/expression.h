#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kiln::ir {

/// A size that a trace leaves open. Each call gives it a value, which is read from the sizes of its inputs.
struct Symbol {
  /// The `highest` of a symbol that was declared without one.
  static constexpr std::int64_t kNoLimit = (std::int64_t{1} << 31) - 1;

  std::string name;
  std::int64_t lowest = 1;
  std::int64_t highest = 1;
  /// Its value in the example that the trace was made from. Kernels are tuned for about that.
  std::int64_t example = 1;
  bool operator==(const Symbol&) const = default;
};

/// A number that depends on a trace's symbols.
struct Expression {
  enum class Kind : std::uint8_t {
    Constant,  ///< `value`.
    Symbol,    ///< Symbol number `value`.
    // The others have two operands. Division rounds down, as Python's does.
    Add,
    Subtract,
    Multiply,
    FloorDivide,
    Modulo,
    Min,
    Max,
    // Comparisons give 1 or 0, so that `Min` is "and" and `Max` is "or".
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    // These three are real-valued, and so is any of `Add` to `Max` that has a real operand.
    Real,  ///< The double whose bits are `value`. It has no operands.
    Divide,
    Power,
    // These make an integer of their one operand.
    Floor,
    Truncate,
  };
  Kind kind = Kind::Constant;
  std::int64_t value = 0;
  std::vector<Expression> operands;
  bool operator==(const Expression&) const = default;
};

std::size_t operand_count(Expression::Kind kind);
bool is_real(const Expression& expression);

/// Nothing where it overflows, divides by zero or is real-valued.
std::optional<std::int64_t> apply(Expression::Kind kind, std::int64_t left, std::int64_t right);
std::optional<std::int64_t> evaluate(const Expression& expression, std::span<const std::int64_t> symbols);
/// For an expression of either type.
std::optional<double> evaluate_real(const Expression& expression, std::span<const std::int64_t> symbols);

/// As Python would spell it: "2*length + 1".
std::string spell(const Expression& expression, std::span<const Symbol> symbols);

}  // namespace kiln::ir
