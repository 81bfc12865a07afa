#include "compiler/ir/expression.h"

#include <algorithm>
#include <limits>

namespace kiln::ir {

using Kind = Expression::Kind;

std::optional<std::int64_t> apply(Kind kind, std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  switch (kind) {
    case Kind::Add:
      return __builtin_add_overflow(left, right, &result) ? std::nullopt : std::optional(result);
    case Kind::Subtract:
      return __builtin_sub_overflow(left, right, &result) ? std::nullopt : std::optional(result);
    case Kind::Multiply:
      return __builtin_mul_overflow(left, right, &result) ? std::nullopt : std::optional(result);
    case Kind::FloorDivide:
    case Kind::Modulo: {
      if (right == 0 || (right == -1 && left == std::numeric_limits<std::int64_t>::min())) return std::nullopt;
      const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
      return kind == Kind::Modulo ? left % right + (rounded_up ? right : 0) : left / right - (rounded_up ? 1 : 0);
    }
    case Kind::Min:
      return std::min(left, right);
    case Kind::Max:
      return std::max(left, right);
    default:
      return std::nullopt;
  }
}

std::optional<std::int64_t> evaluate(const Expression& expression, std::span<const std::int64_t> symbols) {
  if (expression.kind == Kind::Constant) return expression.value;
  if (expression.kind == Kind::Symbol) return symbols[expression.value];
  const auto left = evaluate(expression.operands[0], symbols);
  const auto right = evaluate(expression.operands[1], symbols);
  return left && right ? apply(expression.kind, *left, *right) : std::nullopt;
}

}  // namespace kiln::ir
