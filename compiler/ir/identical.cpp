#include "compiler/ir/identical.h"

#include <algorithm>
#include <bit>

namespace kiln::ir {
namespace {

bool same_bits(double a, double b) { return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b); }

template <typename Item>
bool all_identical(const std::vector<Item>& a, const std::vector<Item>& b) {
  return std::ranges::equal(a, b, [](const Item& x, const Item& y) { return identical(x, y); });
}

bool holds_a_constant(const Argument& result) {
  if (const auto* list = std::get_if<Argument::List>(&result.value)) {
    return std::ranges::any_of(*list, holds_a_constant);
  }
  return !std::holds_alternative<ValueRef>(result.value) && !std::holds_alternative<std::monostate>(result.value);
}

}  // namespace

bool identical(const Argument& a, const Argument& b) {
  if (a.value.index() != b.value.index()) return false;
  // Every call compares these two kinds, for which the variant's own comparison is slow.
  if (std::holds_alternative<std::monostate>(a.value)) return true;
  if (const auto* text = std::get_if<std::string>(&a.value)) return *text == std::get<std::string>(b.value);
  if (const auto* real = std::get_if<double>(&a.value)) return same_bits(*real, std::get<double>(b.value));
  if (const auto* complex = std::get_if<std::complex<double>>(&a.value)) {
    const auto& other = std::get<std::complex<double>>(b.value);
    return same_bits(complex->real(), other.real()) && same_bits(complex->imag(), other.imag());
  }
  if (const auto* list = std::get_if<Argument::List>(&a.value)) {
    return all_identical(*list, std::get<Argument::List>(b.value));
  }
  return a == b;
}

bool identical(const Tree& a, const Tree& b) {
  return a.kind == b.kind && identical(a.constant, b.constant) && a.type == b.type && all_identical(a.keys, b.keys) &&
         all_identical(a.children, b.children);
}

bool identical(const TraceNode& a, const TraceNode& b) {
  const auto same_argument = [](const NamedArgument& x, const NamedArgument& y) {
    return x.name == y.name && identical(x.value, y.value);
  };
  return a.op == b.op && a.grad_enabled == b.grad_enabled &&
         std::ranges::equal(a.arguments, b.arguments, same_argument) && all_identical(a.results, b.results);
}

bool identical(const Signature& a, const Signature& b) {
  return a.inputs == b.inputs && a.overlaps == b.overlaps && a.training == b.training &&
         a.default_dtype == b.default_dtype && a.autocast == b.autocast && identical(a.arguments, b.arguments);
}

bool identical(const GuardedTrace& a, const GuardedTrace& b) {
  return a.differentiable == b.differentiable && identical(a.signature, b.signature) &&
         identical(a.results, b.results) && a.trace.inputs == b.trace.inputs && a.trace.captures == b.trace.captures &&
         a.trace.outputs == b.trace.outputs && a.trace.symbols == b.trace.symbols && a.trace.sizes == b.trace.sizes &&
         a.trace.conditions == b.trace.conditions && a.trace.confirmed == b.trace.confirmed &&
         all_identical(a.trace.nodes, b.trace.nodes);
}

bool is_value_guard(const TraceNode& node) { return std::ranges::any_of(node.results, holds_a_constant); }

bool part_at_value_guard(const Trace& a, const Trace& b) {
  const auto [in_a, in_b] =
      std::ranges::mismatch(a.nodes, b.nodes, [](const TraceNode& x, const TraceNode& y) { return identical(x, y); });
  if (in_a != a.nodes.end() && in_b != b.nodes.end() && is_value_guard(*in_a) && is_value_guard(*in_b)) return true;
  // A guard on a tensor's elements keeps them in a constant, so its sides differ in no node.
  return std::any_of(a.nodes.begin(), in_a, [](const TraceNode& node) { return node.op == "aten::equal"; });
}

}  // namespace kiln::ir
