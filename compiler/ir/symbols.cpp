#include "compiler/ir/symbols.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <numeric>
#include <random>

#include "compiler/ir/internal_error.h"

namespace kiln::ir {
namespace {

using Kind = Expression::Kind;

/// An example is often a toy. Tuning for a size below this would be wrong for most calls.
constexpr std::int64_t kLeastTypical = 24;
/// Bounds what a file's expressions can cost to multiply out. Real sizes have a few dozen terms.
constexpr std::size_t kMostTerms = 512;
constexpr std::size_t kHighestDegree = 32;

std::int64_t apply_exactly(Kind kind, std::int64_t a, std::int64_t b) { return combine(kind, a, b).example(); }

/// A dimension of size 1 broadcasts and has no place in memory order, so it is another program.
Bounds range_of(const Symbol& symbol, std::int64_t recorded) {
  return {static_cast<long double>(std::min(std::max<std::int64_t>(symbol.lowest, 2), recorded)),
          static_cast<long double>(std::max(symbol.highest, recorded))};
}

Bounds bounds_of(Size size) {
  const auto value = static_cast<long double>(size.example());
  return size.is_constant() ? Bounds{value, value} : size.formula()->bounds;
}

/// For an operation whose extremes lie at its operands' own, as a divisor is positive.
Bounds apply_to_bounds(Kind kind, Bounds a, Bounds b) {
  const auto at = [kind](long double x, long double y) {
    if (kind == Kind::Multiply) return x * y;
    if (kind == Kind::FloorDivide) return std::floor(x / std::max(y, 1.0L));
    return kind == Kind::Min ? std::min(x, y) : std::max(x, y);
  };
  const auto [lowest, highest] =
      std::minmax({at(a.lowest, b.lowest), at(a.lowest, b.highest), at(a.highest, b.lowest), at(a.highest, b.highest)});
  return {lowest, highest};
}

bool always_at_most(Size a, Size b) { return bounds_of(b - a).lowest >= 0; }

/// Low and high values with all sorts of remainders, in other combinations for each symbol.
Samples spread_of(const Symbol& symbol, std::int64_t recorded, std::minstd_rand& random) {
  const auto lowest = static_cast<std::int64_t>(range_of(symbol, recorded).lowest);
  const std::int64_t highest = std::max(std::min<std::int64_t>(symbol.highest, 5000), recorded);
  Samples samples{recorded, std::clamp(std::max(symbol.example, kLeastTypical), lowest, highest), lowest, highest};
  for (std::size_t i = 4; i < samples.size(); ++i) {
    const std::int64_t reach = std::array<std::int64_t, 4>{8, 64, 64, 5000}.at((random() >> 8) % 4);
    samples.at(i) = lowest + static_cast<std::int64_t>(random() >> 8) % std::min(highest - lowest + 1, reach);
  }
  return samples;
}

Terms terms_of(Size size) {
  if (!size.is_constant()) return *size.formula()->terms;
  return size == 0 ? Terms() : Terms{{{}, size.example()}};
}

/// Adds `coefficient * monomial * terms` to `sum`.
void add_product(Terms& sum, std::int64_t coefficient, const Monomial& monomial, const Terms& terms) {
  for (const auto& [other, factor] : terms) {
    Monomial product;
    std::ranges::merge(monomial, other, std::back_inserter(product));
    check(product.size() <= kHighestDegree && sum.size() <= kMostTerms, "a size is too long a formula");
    const auto entry = sum.try_emplace(std::move(product), 0).first;
    entry->second = apply_exactly(Kind::Add, entry->second, apply_exactly(Kind::Multiply, coefficient, factor));
    if (entry->second == 0) sum.erase(entry);
  }
}

}  // namespace

Symbols::Symbols(std::span<const Symbol> declared, std::span<const std::int64_t> recorded,
                 const std::vector<bool>& is_fixed) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed,cert-msc32-c,cert-msc51-cpp): compiling must be repeatable.
  std::minstd_rand random(1);
  for (std::size_t i = 0; i < declared.size(); ++i) {
    symbols_.push_back(is_fixed[i] ? Size(recorded[i])
                                   : add_atom({.symbol = static_cast<std::int32_t>(i),
                                               .samples = spread_of(declared[i], recorded[i], random),
                                               .bounds = range_of(declared[i], recorded[i])}));
  }
}

bool Symbols::admits(std::size_t number, std::int64_t value) const {
  const Bounds range = bounds_of(symbols_[number]);
  return range.lowest <= value && value <= range.highest;
}

std::optional<Size> Symbols::size_of(const Expression& expression) const {
  if (expression.kind == Kind::Constant) return expression.value;
  if (expression.kind == Kind::Symbol) return symbols_.at(expression.value);
  if (expression.kind > Kind::Max) return std::nullopt;
  const auto left = size_of(expression.operands.at(0));
  const auto right = size_of(expression.operands.at(1));
  if (!left || !right) return std::nullopt;
  return ir::combine(expression.kind, *left, *right);
}

std::size_t Symbols::OperationHash::operator()(const Operation& operation) const {
  std::size_t hash = 0;
  const auto mix = [&]<typename T>(const T& part) { hash = hash * 0x9e3779b97f4a7c15 + std::hash<T>()(part); };
  std::apply([&](const auto&... parts) { (mix(parts), ...); }, operation);
  return hash;
}

Size Symbols::combine(Kind kind, Size a, Size b) {
  const Operation operation{kind, a.formula(), a.example(), b.formula(), b.example()};
  if (const auto known = results_.find(operation); known != results_.end()) return known->second;
  const Size result = compute(kind, a, b);
  return results_[operation] = result;
}

Size Symbols::compute(Kind kind, Size a, Size b) {
  Terms terms;
  switch (kind) {
    case Kind::Add:
    case Kind::Subtract:
      terms = terms_of(a);
      add_product(terms, kind == Kind::Add ? 1 : -1, {}, terms_of(b));
      return intern(std::move(terms));
    case Kind::Multiply:
      for (const auto& [monomial, coefficient] : terms_of(a)) add_product(terms, coefficient, monomial, terms_of(b));
      return intern(std::move(terms));
    case Kind::FloorDivide:
      check(b.example() != 0, "a size is divided by zero");
      return b < 0 ? floor_divide(-a, -b) : floor_divide(a, b);
    case Kind::Modulo:
      return a % b;
    default:
      if (always_at_most(a, b)) return kind == Kind::Min ? a : b;
      if (always_at_most(b, a)) return kind == Kind::Min ? b : a;
      return sorts_before(a, b) ? opaque(kind, a, b) : opaque(kind, b, a);
  }
}

// Quotients are brought to one form, so that a size which was reached in two ways is seen to be the same.
Size Symbols::floor_divide(Size a, Size b) {
  if (!b.is_constant()) {
    ir::assume_not_negative(b - 1);
    const auto [quotient, rest] = split(a, b);
    return always_at_most(0, rest) && always_at_most(rest, b - 1) ? quotient : opaque(Kind::FloorDivide, a, b);
  }
  Terms whole;
  Terms rest;
  std::int64_t common = b.example();
  for (const auto& [monomial, coefficient] : terms_of(a)) {
    const std::int64_t left = apply_exactly(Kind::Modulo, coefficient, b.example());
    if (left != coefficient) whole[monomial] = apply_exactly(Kind::FloorDivide, coefficient, b.example());
    if (left != 0) rest[monomial] = left;
    if (!monomial.empty()) common = std::gcd(common, left);
  }
  const Size quotient = intern(std::move(whole));
  if (common == b.example()) return quotient;
  for (auto& term : rest) term.second /= common;
  std::erase_if(rest, [](const auto& term) { return term.second == 0; });
  b /= common;

  const auto [monomial, coefficient] = *rest.begin();
  const Size dividend = intern(std::move(rest));
  const Atom& first = atoms_[monomial.front()];
  if (monomial.size() == 1 && coefficient == 1 && first.kind == Kind::FloorDivide && first.right.is_constant()) {
    const Size added = dividend - intern({{monomial, 1}});
    if (added.is_constant()) return quotient + (first.left + added * first.right) / (first.right * b);
  }
  return quotient + opaque(Kind::FloorDivide, dividend, b);
}

std::pair<Size, Size> Symbols::split(Size a, Size b) {
  if (a.typical() < 0 && (-a).typical() > 0) {
    const auto [quotient, rest] = ir::split(-a, b);
    return {-quotient, -rest};
  }
  // Remembered under a kind that is no operation.
  const Operation operation{Kind::Symbol, a.formula(), a.example(), b.formula(), b.example()};
  auto known = results_.find(operation);
  if (known == results_.end()) {
    const Terms divisor = terms_of(b);
    const auto& [leading, scale] = *divisor.begin();
    Terms quotient;
    Terms rest = terms_of(a);
    for (auto term = rest.begin(); term != rest.end();) {
      const auto [monomial, coefficient] = *term;
      if (coefficient / scale != 0 && std::ranges::includes(monomial, leading)) {
        Monomial factor;
        std::ranges::set_difference(monomial, leading, std::back_inserter(factor));
        add_product(rest, -(coefficient / scale), factor, divisor);
        quotient[factor] = coefficient / scale;
      }
      term = rest.upper_bound(monomial);
    }
    const bool overshoots = intern(std::move(rest)).typical() < 0;
    known = results_.emplace(operation, intern(std::move(quotient)) - (overshoots ? 1 : 0)).first;
  }
  const Size quotient = known->second;
  return {quotient, a - quotient * b};
}

void Symbols::add_term(Polynomial& formula, const Monomial& monomial, std::int64_t coefficient) const {
  // The samples wrap around, but the recorded value is exact.
  std::array<std::uint64_t, Samples().size()> products{};
  products.fill(coefficient);
  std::int64_t recorded = coefficient;
  Bounds bounds = bounds_of(coefficient);
  for (const std::int32_t number : monomial) {
    const Atom& atom = atoms_[number];
    std::ranges::transform(products, atom.samples, products.begin(), std::multiplies<std::uint64_t>());
    recorded = apply_exactly(Kind::Multiply, recorded, atom.samples[0]);
    bounds = apply_to_bounds(Kind::Multiply, bounds, atom.bounds);
  }
  recorded = apply_exactly(Kind::Add, formula.samples[0], recorded);
  std::ranges::transform(products, formula.samples, formula.samples.begin(), std::plus<std::uint64_t>());
  formula.samples[0] = recorded;
  formula.bounds = {formula.bounds.lowest + bounds.lowest, formula.bounds.highest + bounds.highest};
}

Size Symbols::intern(Terms terms) {
  if (terms.empty()) return 0;
  if (terms.begin()->first.empty()) return terms.begin()->second;
  const auto [entry, is_new] = formulas_.try_emplace(std::move(terms));
  Polynomial& formula = entry->second;
  if (is_new) {
    formula = {this, static_cast<std::int32_t>(formulas_.size() - 1), &entry->first};
    for (const auto& [monomial, coefficient] : entry->first) add_term(formula, monomial, coefficient);
  }
  return {formula.samples[0], &formula};
}

Size Symbols::add_atom(Atom atom) {
  atoms_.push_back(atom);
  return intern({{{static_cast<std::int32_t>(atoms_.size() - 1)}, 1}});
}

Size Symbols::opaque(Kind kind, Size left, Size right) {
  const auto known = std::ranges::find_if(
      atoms_, [&](const Atom& atom) { return atom.kind == kind && atom.left == left && atom.right == right; });
  if (known != atoms_.end()) return intern({{{static_cast<std::int32_t>(known - atoms_.begin())}, 1}});
  Atom atom{kind, 0, left, right, {}, apply_to_bounds(kind, bounds_of(left), bounds_of(right))};
  if (atom.bounds.lowest == atom.bounds.highest) return static_cast<std::int64_t>(atom.bounds.lowest);
  for (std::size_t i = 0; i < atom.samples.size(); ++i) {
    const auto sample = [i](Size size) { return size.is_constant() ? size.example() : size.formula()->samples.at(i); };
    // The samples only steer shortcuts, so a rare overflow among them is harmless.
    atom.samples.at(i) = apply(kind, sample(left), sample(right)).value_or(0);
  }
  return add_atom(atom);
}

void Symbols::assume_not_negative(const Polynomial& formula) {
  is_assumed_.resize(formulas_.size());
  if (is_assumed_[formula.number] || formula.bounds.lowest >= 0) return;
  is_assumed_[formula.number] = true;
  assumptions_.push_back(&formula);
  for (std::size_t i = 0; i < formula.samples.size(); ++i) is_ruled_out_.at(i) |= formula.samples.at(i) < 0;
}

std::int64_t Symbols::lowest_sample(const Polynomial& formula) const {
  std::int64_t lowest = formula.samples[0];
  for (std::size_t i = 1; i < formula.samples.size(); ++i) {
    if (!is_ruled_out_.at(i)) lowest = std::min(lowest, formula.samples.at(i));
  }
  return lowest;
}

std::string to_text(const Symbols& symbols) {
  std::string text;
  for (std::size_t i = 0; i < symbols.symbol_count(); ++i) {
    if (symbols.symbol(i).is_constant()) text += "s" + std::to_string(i) + " == " + to_text(symbols.symbol(i)) + "\n";
  }
  for (const Polynomial* formula : symbols.assumptions()) text += to_text(Size(0, formula)) + " >= 0\n";
  return text;
}

SizeValues::SizeValues(const Symbols& symbols, std::span<const std::int64_t> values)
    : symbols_(&symbols), values_(values), known_(symbols.formula_count()) {}

bool SizeValues::are_served() {
  for (std::size_t i = 0; i < symbols_->symbol_count(); ++i) {
    if (!symbols_->admits(i, values_[i])) return false;
  }
  const auto holds = [&](const Polynomial* formula) { return (*this)({0, formula}) >= 0; };
  return std::ranges::all_of(symbols_->assumptions(), holds) && !has_failed_;
}

std::int64_t SizeValues::operator()(Size size) {
  if (size.is_constant()) return size.example();
  if (const auto known = known_[size.formula()->number]) return *known;
  const auto checked = [&](Kind kind, std::int64_t a, std::int64_t b) {
    const auto result = apply(kind, a, b);
    has_failed_ |= !result;
    return result.value_or(0);
  };
  std::int64_t sum = 0;
  for (const auto& [monomial, coefficient] : *size.formula()->terms) {
    std::int64_t product = coefficient;
    for (const std::int32_t number : monomial) {
      const Atom& atom = symbols_->atom(number);
      const std::int64_t factor = atom.kind == Kind::Symbol
                                      ? values_[atom.symbol]
                                      : checked(atom.kind, (*this)(atom.left), (*this)(atom.right));
      product = checked(Kind::Multiply, product, factor);
    }
    sum = checked(Kind::Add, sum, product);
  }
  known_[size.formula()->number] = sum;
  return sum;
}

}  // namespace kiln::ir
