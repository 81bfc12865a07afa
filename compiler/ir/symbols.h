#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "compiler/ir/size.h"

namespace kiln::ir {

class Symbols;

/// A formula's values at some sizes: the recorded ones, the typical ones, and a spread over the ranges.
using Samples = std::array<std::int64_t, 64>;

/// What a formula lies between, at all sizes in the symbols' ranges.
struct Bounds {
  long double lowest = 0;
  long double highest = 0;
};

/// A factor that is no sum or product: a symbol, or a quotient, minimum or maximum of two sizes.
struct Atom {
  Expression::Kind kind = Expression::Kind::Symbol;
  std::int32_t symbol = 0;
  Size left;
  Size right;
  Samples samples{};
  Bounds bounds;
};

/// The atoms of a product, by their numbers, in order.
using Monomial = std::vector<std::int32_t>;
struct ByDegree {
  bool operator()(const Monomial& a, const Monomial& b) const {
    return a.size() != b.size() ? a.size() > b.size() : a < b;
  }
};
/// Coefficients, none of them 0, with the leading term first.
using Terms = std::map<Monomial, std::int64_t, ByDegree>;

/// Each exists once, so equal formulas are the same pointer.
struct Polynomial {
  Symbols* owner = nullptr;
  std::int32_t number = 0;
  const Terms* terms = nullptr;
  Samples samples{};
  Bounds bounds;
};

/// Owns the formulas of one compilation, and what it assumed of them. One thread builds it; then any may read it.
class Symbols {
 public:
  /// `recorded` stands beside `declared`. A symbol that `is_fixed` is a constant.
  Symbols(std::span<const Symbol> declared, std::span<const std::int64_t> recorded, const std::vector<bool>& is_fixed);
  Symbols(const Symbols&) = delete;
  Symbols& operator=(const Symbols&) = delete;

  [[nodiscard]] Size symbol(std::size_t number) const { return symbols_[number]; }
  /// Nothing where the expression is of a kind that no `Size` can be.
  [[nodiscard]] std::optional<Size> size_of(const Expression& expression) const;

  Size combine(Expression::Kind kind, Size a, Size b);
  std::pair<Size, Size> split(Size a, Size b);
  void assume_not_negative(const Polynomial& formula);
  /// The lowest of the samples at which all assumptions hold.
  [[nodiscard]] std::int64_t lowest_sample(const Polynomial& formula) const;

  [[nodiscard]] const Atom& atom(std::int32_t number) const { return atoms_[number]; }
  [[nodiscard]] const std::vector<const Polynomial*>& assumptions() const { return assumptions_; }
  [[nodiscard]] std::size_t formula_count() const { return formulas_.size(); }
  [[nodiscard]] std::size_t symbol_count() const { return symbols_.size(); }
  /// Whether a symbol may have this value.
  [[nodiscard]] bool admits(std::size_t number, std::int64_t value) const;

 private:
  using Operation = std::tuple<Expression::Kind, const Polynomial*, std::int64_t, const Polynomial*, std::int64_t>;
  struct OperationHash {
    std::size_t operator()(const Operation& operation) const;
  };

  Size compute(Expression::Kind kind, Size a, Size b);
  Size floor_divide(Size a, Size b);
  void add_term(Polynomial& formula, const Monomial& monomial, std::int64_t coefficient) const;
  Size intern(Terms terms);
  Size add_atom(Atom atom);
  Size opaque(Expression::Kind kind, Size left, Size right);

  Sizes symbols_;
  std::deque<Atom> atoms_;
  std::map<Terms, Polynomial> formulas_;
  std::unordered_map<Operation, Size, OperationHash> results_;
  std::vector<const Polynomial*> assumptions_;
  std::vector<bool> is_assumed_;
  std::array<bool, Samples().size()> is_ruled_out_{};
};

/// What was assumed, a line for each.
std::string to_text(const Symbols& symbols);

/// What the formulas of a compilation come to in one call.
class SizeValues {
 public:
  SizeValues(const Symbols& symbols, std::span<const std::int64_t> values);

  /// Whether the compilation holds for this call. It is false too once a value has overflowed.
  [[nodiscard]] bool are_served();
  std::int64_t operator()(Size size);

 private:
  const Symbols* symbols_;
  std::span<const std::int64_t> values_;
  std::vector<std::optional<std::int64_t>> known_;
  bool has_failed_ = false;
};

}  // namespace kiln::ir
