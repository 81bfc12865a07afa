#include "compiler/ir/size.h"

#include <algorithm>

#include "compiler/ir/internal_error.h"
#include "compiler/ir/symbols.h"

namespace kiln::ir {
namespace {

using Kind = Expression::Kind;

Symbols& owner_of(Size a, Size b) { return *(a.is_constant() ? b : a).formula()->owner; }

void collect_symbols(Size size, std::vector<std::int32_t>& symbols) {
  if (size.is_constant()) return;
  for (const auto& term : *size.formula()->terms) {
    for (const std::int32_t number : term.first) {
      const Atom& atom = size.formula()->owner->atom(number);
      if (atom.kind == Kind::Symbol) symbols.push_back(atom.symbol);
      collect_symbols(atom.left, symbols);
      collect_symbols(atom.right, symbols);
    }
  }
}

std::string atom_text(const Atom& atom) {
  if (atom.kind == Kind::Symbol) return "s" + std::to_string(atom.symbol);
  const char* name = atom.kind == Kind::Min ? "min(" : atom.kind == Kind::Max ? "max(" : "floordiv(";
  return name + to_text(atom.left) + ", " + to_text(atom.right) + ")";
}

}  // namespace

std::int64_t Size::typical() const { return is_constant() ? example_ : formula_->samples[1]; }

std::int64_t Size::smallest() const { return is_constant() ? example_ : formula_->owner->lowest_sample(*formula_); }

std::int64_t Size::demand_fixed() const {
  NeedsFixedSymbols demand;
  collect_symbols(*this, demand.symbols);
  throw NeedsFixedSymbols(demand);
}

Size combine(Kind kind, Size a, Size b) {
  if (!a.is_constant() || !b.is_constant()) return owner_of(a, b).combine(kind, a, b);
  const auto result = apply(kind, a.example(), b.example());
  if (!result) throw InternalError("a size overflows or is divided by zero");
  return *result;
}

Size min(Size a, Size b) { return combine(Kind::Min, a, b); }

Size max(Size a, Size b) { return combine(Kind::Max, a, b); }

std::pair<Size, Size> split(Size a, Size b) {
  if (a.is_constant() && b.is_constant()) return {a.example() / b.example(), a.example() % b.example()};
  return owner_of(a, b).split(a, b);
}

void assume_not_negative(Size size) {
  check(size.example() >= 0, "an assumption does not hold in the recorded run");
  if (!size.is_constant()) size.formula()->owner->assume_not_negative(*size.formula());
}

bool generally_at_most(Size a, Size b) { return (b - a).smallest() >= 0 && a <= b; }

bool agree(Size a, Size b) { return a == b || (a.example() == b.example() && a <= b && b <= a); }

bool agree(const Sizes& a, const Sizes& b) {
  return std::ranges::equal(a, b, [](Size x, Size y) { return agree(x, y); });
}

bool sorts_before(Size a, Size b) {
  const auto key = [](Size size) {
    return std::pair(size.is_constant() ? -1 : size.formula()->number, size.example());
  };
  return key(a) < key(b);
}

std::string to_text(Size size) {
  if (size.is_constant()) return std::to_string(size.example());
  std::string text;
  for (const auto& [monomial, coefficient] : *size.formula()->terms) {
    std::string product = coefficient == 1 && !monomial.empty() ? "" : std::to_string(coefficient);
    for (const std::int32_t number : monomial)
      product += (product.empty() ? "" : "*") + atom_text(size.formula()->owner->atom(number));
    text += (text.empty() || coefficient < 0 ? "" : "+") + product;
  }
  return text;
}

}  // namespace kiln::ir
