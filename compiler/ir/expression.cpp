#include "compiler/ir/expression.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <string_view>

#include "compiler/ir/text.h"

namespace kiln::ir {

using Kind = Expression::Kind;

namespace {

bool is_comparison(Kind kind) { return kind >= Kind::Equal && kind <= Kind::LessOrEqual; }

template <typename Operand>
bool compare_operands(Kind kind, Operand left, Operand right) {
  if (kind == Kind::Equal) return left == right;
  if (kind == Kind::NotEqual) return left != right;
  return kind == Kind::Less ? left < right : left <= right;
}

double apply_real(Kind kind, double left, double right) {
  switch (kind) {
    case Kind::Add:
      return left + right;
    case Kind::Subtract:
      return left - right;
    case Kind::Multiply:
      return left * right;
    case Kind::FloorDivide:
      return std::floor(left / right);
    case Kind::Modulo:
      return left - right * std::floor(left / right);
    case Kind::Min:
      return std::min(left, right);
    case Kind::Max:
      return std::max(left, right);
    case Kind::Divide:
      return left / right;
    default:
      return std::pow(left, right);
  }
}

/// How a kind is spelt, and how tightly it binds. What is spelt as a call or a word binds tightest.
struct Notation {
  std::string_view text;
  int precedence;
};
constexpr int kTightest = 4;
constexpr std::array<Notation, 18> kNotations{{
    {"", kTightest},
    {"", kTightest},
    {" + ", 1},
    {" - ", 1},
    {"*", 2},
    {"//", 2},
    {"%", 2},
    {"min", kTightest},
    {"max", kTightest},
    {" == ", 0},
    {" != ", 0},
    {" < ", 0},
    {" <= ", 0},
    {"", kTightest},
    {"/", 2},
    {"pow", kTightest},
    {"floor", kTightest},
    {"int", kTightest},
}};

const Notation& notation_of(const Expression& expression) {
  return kNotations.at(static_cast<std::size_t>(expression.kind));
}

}  // namespace

std::size_t operand_count(Kind kind) {
  if (kind == Kind::Constant || kind == Kind::Symbol || kind == Kind::Real) return 0;
  return kind == Kind::Floor || kind == Kind::Truncate ? 1 : 2;
}

bool is_real(const Expression& expression) {
  const Kind kind = expression.kind;
  if (kind == Kind::Real || kind == Kind::Divide || kind == Kind::Power) return true;
  return kind <= Kind::Max && std::ranges::any_of(expression.operands, is_real);
}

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
      return is_comparison(kind) ? std::optional<std::int64_t>(compare_operands(kind, left, right)) : std::nullopt;
  }
}

std::optional<std::int64_t> evaluate(const Expression& expression, std::span<const std::int64_t> symbols) {
  const Kind kind = expression.kind;
  if (kind == Kind::Constant) return expression.value;
  if (kind == Kind::Symbol) return symbols[expression.value];
  if (kind == Kind::Real) return std::nullopt;
  if (operand_count(kind) == 1) {
    const auto real = evaluate_real(expression.operands[0], symbols);
    if (!real || std::abs(*real) >= 0x1p63) return std::nullopt;
    return static_cast<std::int64_t>(kind == Kind::Floor ? std::floor(*real) : *real);
  }
  if (is_comparison(kind) && std::ranges::any_of(expression.operands, is_real)) {
    const auto left = evaluate_real(expression.operands[0], symbols);
    const auto right = evaluate_real(expression.operands[1], symbols);
    return left && right ? std::optional<std::int64_t>(compare_operands(kind, *left, *right)) : std::nullopt;
  }
  const auto left = evaluate(expression.operands[0], symbols);
  const auto right = evaluate(expression.operands[1], symbols);
  return left && right ? apply(kind, *left, *right) : std::nullopt;
}

std::optional<double> evaluate_real(const Expression& expression, std::span<const std::int64_t> symbols) {
  if (!is_real(expression)) {
    const auto integer = evaluate(expression, symbols);
    return integer ? std::optional(static_cast<double>(*integer)) : std::nullopt;
  }
  auto result = std::bit_cast<double>(expression.value);
  if (expression.kind != Kind::Real) {
    const auto left = evaluate_real(expression.operands[0], symbols);
    const auto right = evaluate_real(expression.operands[1], symbols);
    if (!left || !right) return std::nullopt;
    result = apply_real(expression.kind, *left, *right);
  }
  return std::isfinite(result) ? std::optional(result) : std::nullopt;
}

std::string spell(const Expression& expression, std::span<const Symbol> symbols) {
  if (expression.kind == Kind::Constant) return std::to_string(expression.value);
  if (expression.kind == Kind::Symbol) return symbols[expression.value].name;
  if (expression.kind == Kind::Real) return to_text(std::bit_cast<double>(expression.value));
  const Notation& notation = notation_of(expression);
  const auto operand = [&](const Expression& inner, int least) {
    return notation_of(inner).precedence < least ? "(" + spell(inner, symbols) + ")" : spell(inner, symbols);
  };
  const std::vector<Expression>& operands = expression.operands;
  const std::string name(notation.text);
  if (notation.precedence < kTightest) {
    return operand(operands[0], notation.precedence) + name + operand(operands[1], notation.precedence + 1);
  }
  return name + "(" + operand(operands[0], 0) + (operands.size() > 1 ? ", " + operand(operands[1], 0) : "") + ")";
}

}  // namespace kiln::ir
