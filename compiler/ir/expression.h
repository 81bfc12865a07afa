#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kiln::ir {

/// A size that a trace leaves open. Each call gives it a value, which is read from the sizes of its inputs.
struct Symbol {
  std::string name;
  std::int64_t lowest = 1;
  std::int64_t highest = 1;
  /// Its value in the example that the trace was made from. Kernels are tuned for about that.
  std::int64_t example = 1;
  bool operator==(const Symbol&) const = default;
};

/// An integer that depends on a trace's symbols.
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
  };
  Kind kind = Kind::Constant;
  std::int64_t value = 0;
  std::vector<Expression> operands;
  bool operator==(const Expression&) const = default;
};

/// Nothing where it overflows or divides by zero.
std::optional<std::int64_t> apply(Expression::Kind kind, std::int64_t left, std::int64_t right);
std::optional<std::int64_t> evaluate(const Expression& expression, std::span<const std::int64_t> symbols);

}  // namespace kiln::ir
