#include "compiler/ir/open_sizes.h"

#include <algorithm>

namespace kiln::ir {
namespace {

bool specialize_in_place(Argument& argument, std::span<const std::int64_t> symbols) {
  if (auto* list = std::get_if<Argument::List>(&argument.value)) {
    return std::ranges::all_of(*list, [&](Argument& item) { return specialize_in_place(item, symbols); });
  }
  const auto* expression = std::get_if<Expression>(&argument.value);
  if (expression == nullptr) return true;
  const auto assign = [&](const auto& number) {
    if (number) argument.value = *number;
    return number.has_value();
  };
  return is_real(*expression) ? assign(evaluate_real(*expression, symbols)) : assign(evaluate(*expression, symbols));
}

}  // namespace

std::optional<SymbolValue> solve(const Expression& expression, std::int64_t size) {
  using enum Expression::Kind;
  const Expression::Kind kind = expression.kind;
  if (kind == Symbol) return SymbolValue{static_cast<std::size_t>(expression.value), size};
  if (kind != Add && kind != Subtract && kind != Multiply) return std::nullopt;
  const bool is_constant_first = kind != Subtract && expression.operands[0].kind == Constant;
  const Expression& constant = expression.operands[is_constant_first ? 0 : 1];
  if (constant.kind != Constant) return std::nullopt;
  const auto inner = apply(kind == Add ? Subtract : kind == Subtract ? Add : FloorDivide, size, constant.value);
  return inner ? solve(expression.operands[is_constant_first ? 1 : 0], *inner) : std::nullopt;
}

std::optional<Shape> specialize(std::span<const Expression> sizes, std::span<const std::int64_t> symbols) {
  Shape shape;
  for (const Expression& size : sizes) {
    const auto value = evaluate(size, symbols);
    if (!value) return std::nullopt;
    shape.push_back(*value);
  }
  return shape;
}

std::optional<TraceNode> specialize(TraceNode node, std::span<const std::int64_t> symbols) {
  for (NamedArgument& argument : node.arguments) {
    if (!specialize_in_place(argument.value, symbols)) return std::nullopt;
  }
  return node;
}

const Expression* failed_condition(const Trace& trace, std::span<const std::int64_t> symbols) {
  for (const Expression& condition : trace.conditions) {
    if (evaluate(condition, symbols).value_or(0) == 0) return &condition;
  }
  return nullptr;
}

}  // namespace kiln::ir
