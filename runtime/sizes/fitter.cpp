#include "runtime/sizes/fitter.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <ranges>

#include "compiler/decompose/size_rules.h"
#include "compiler/ir/symbols.h"

namespace kiln::runtime {
namespace {

using ir::Expression;
using ir::Size;

/// One integer's values, in each run.
using Column = ir::Shape;

Expression expression_of(Size size) {
  using enum Expression::Kind;
  if (size.is_constant()) return {Constant, size.example()};
  const auto join = [](Expression::Kind kind, std::optional<Expression>& left, Expression right) {
    left = left ? Expression{kind, 0, {std::move(*left), std::move(right)}} : std::move(right);
  };
  std::optional<Expression> sum;
  for (const auto& [monomial, coefficient] : *size.formula()->terms) {
    std::optional<Expression> product;
    if (coefficient != 1 || monomial.empty()) product = Expression{Constant, coefficient};
    for (const std::int32_t number : monomial) {
      const ir::Atom& atom = size.formula()->owner->atom(number);
      join(Multiply, product,
           atom.kind == Symbol ? Expression{Symbol, atom.symbol}
                               : Expression{atom.kind, 0, {expression_of(atom.left), expression_of(atom.right)}});
    }
    join(Add, sum, product.value_or(Expression()));
  }
  return sum.value_or(Expression());
}

std::vector<ir::Symbol> symbols_at(std::span<const std::size_t> roots, const ir::Shape& run) {
  std::vector<ir::Symbol> symbols;
  for (const std::size_t root : roots) symbols.push_back(symbol_like(run[root]));
  return symbols;
}

ir::Shape values_at(std::span<const std::size_t> positions, const ir::Shape& run) {
  ir::Shape values;
  for (const std::size_t position : positions) values.push_back(run[position]);
  return values;
}

class Fitter {
 public:
  Fitter(const ir::Trace& open, std::span<const ir::Shape> runs, std::span<const std::size_t> roots, bool is_bold)
      : open_(open),
        runs_(runs),
        is_bold_(is_bold),
        symbols_(symbols_at(roots, runs.front()), values_at(roots, runs.front()), std::vector<bool>(roots.size())),
        found_(runs.front().size()) {
    for (const ir::Shape& run : runs) symbols_of_runs_.push_back(values_at(roots, run));
    for (std::size_t i = 0; i < roots.size(); ++i) known(symbols_.symbol(i));
  }

  std::vector<Expression> run() {
    fit_given_sizes();
    for (const ir::TraceNode& node : open_.nodes) fit_node(node);
    std::vector<Expression> formulas(found_.size());
    std::ranges::transform(found_, formulas.begin(), [&](Size size) {
      return size.is_constant() ? expression_of(size) : known(size).expression;
    });
    return formulas;
  }

 private:
  struct Known {
    Size size;
    Expression expression;
    Column column;
  };

  class FittedCall final : public decompose::SizedCall {
   public:
    FittedCall(const Fitter& fitter, const ir::TraceNode& node) : SizedCall(node), fitter_(fitter) {}
    [[nodiscard]] ir::Size integer_at(std::int64_t position) const override { return fitter_.found_[position]; }
    [[nodiscard]] ir::Sizes sizes_of(ir::ValueId value) const override {
      ir::Sizes sizes;
      for (const Expression& size : fitter_.open_.sizes[value]) sizes.push_back(integer_at(size.value));
      return sizes;
    }

   private:
    const Fitter& fitter_;
  };

  [[nodiscard]] Column column_at(std::int64_t position) const {
    Column column;
    for (const ir::Shape& run : runs_) column.push_back(run[position]);
    return column;
  }

  static bool is_level(const Column& column) { return std::ranges::count(column, column[0]) == std::ssize(column); }

  /// It adds the formula to the pool.
  const Known& known(Size size) {
    if (const auto found = std::ranges::find(pool_, size, &Known::size); found != pool_.end()) return *found;
    Known fresh{size, expression_of(size), {}};
    for (const ir::Shape& symbols : symbols_of_runs_)
      fresh.column.push_back(ir::evaluate(fresh.expression, symbols).value_or(-1));
    return pool_.emplace_back(std::move(fresh));
  }

  bool gives(Size size, const Column& column) {
    return size.example() == column[0] && (size.is_constant() ? is_level(column) : known(size).column == column);
  }

  /// The formula `make(f, g)` for the first two of the pool with which it gives the column. `make` takes sizes that are
  /// plain numbers as well.
  template <typename Make>
  std::optional<Size> search(const Column& column, const Make& make) const {
    for (const Known& f : pool_) {
      for (const Known& g : pool_) {
        const auto at = [&](std::size_t run) { return make(f.column[run], g.column[run], f, g); };
        if (std::ranges::all_of(std::views::iota(0U, static_cast<unsigned>(column.size())),
                                [&](std::size_t run) { return at(run) == column[run]; })) {
          return make(f.size, g.size, f, g);
        }
      }
    }
    return std::nullopt;
  }

  /// A formula of the pool or a product of two, times a constant.
  std::optional<Size> as_product(const Column& column) const {
    using K = const Known&;
    const auto factor = [&](std::int64_t example) { return example == 0 ? 0 : column[0] / example; };
    if (auto same = search(column, [](Size f, Size, K, K) { return f; })) return same;
    if (auto one = search(column, [&](Size f, Size, K a, K) { return f * factor(a.column[0]); })) return one;
    return search(column, [&](Size f, Size g, K a, K b) { return f * g * factor(a.column[0] * b.column[0]); });
  }

  std::optional<Size> as_any_formula(const Column& column) const {
    using K = const Known&;
    const std::int64_t wanted = column[0];
    if (auto product = as_product(column)) return product;
    if (auto shifted = search(column, [&](Size f, Size, K a, K) { return f + (wanted - a.column[0]); })) return shifted;
    if (auto rest = search(column, [&](Size f, Size, K a, K) { return wanted + a.column[0] - f; })) return rest;
    if (auto sum = search(column, [](Size f, Size g, K, K) { return f + g; })) return sum;
    if (auto gap = search(column, [](Size f, Size g, K, K) { return f - g; })) return gap;
    if (!is_bold_ && runs_.size() < 3) return std::nullopt;

    constexpr std::int64_t kLargestDivisor = 32;
    for (std::int64_t by = 2; by <= kLargestDivisor; ++by) {
      if (auto down = search(column, [&](Size f, Size, K, K) { return f / by; })) return down;
      if (auto up = search(column, [&](Size f, Size, K, K) { return ceil_div(f, by); })) return up;
    }
    for (std::int64_t by = 2; by <= kLargestDivisor; ++by) {
      if (auto padding = search(column, [&](Size f, Size, K, K) { return round_up(f, by) - f; })) return padding;
    }
    const std::int64_t most = std::ranges::max(column);
    if (auto capped = search(column, [&](Size f, Size, K, K) { return min(f, most); })) return capped;
    const auto other = std::ranges::find_if(column, [&](std::int64_t one) { return one != wanted; }) - column.begin();
    return search(column, [&](Size f, Size, K a, K) {
      const std::int64_t step = a.column[other] - a.column[0];
      return wanted + (f - a.column[0]) * (step == 0 ? 0 : (column[other] - wanted) / step);
    });
  }

  void settle(std::int64_t position, std::optional<Size> formula, bool is_given) {
    if (!formula) {
      Unexplained unexplained;
      unexplained.position = position;
      unexplained.is_given = is_given;
      throw Unexplained(unexplained);
    }
    found_[position] = *formula;
    if (!formula->is_constant()) known(*formula);
  }

  /// The smallest come first, so that a product finds its factors.
  void fit_given_sizes() {
    std::vector<bool> is_result(open_.sizes.size());
    for (const ir::TraceNode& node : open_.nodes) {
      for (const ir::Argument& result : node.results)
        for_each_value(result, [&](ir::ValueId id) { is_result[id] = true; });
    }
    std::vector<std::int64_t> positions;
    for (std::size_t value = 0; value < open_.sizes.size(); ++value) {
      if (is_result[value]) continue;
      for (const Expression& size : open_.sizes[value]) positions.push_back(size.value);
    }
    std::ranges::stable_sort(positions, {}, [&](std::int64_t position) { return runs_.front()[position]; });
    for (const std::int64_t position : positions) {
      const Column column = column_at(position);
      settle(position, is_level(column) ? column[0] : as_product(column), /*is_given=*/true);
    }
  }

  /// `nearby` are the formulas of the same node, which are likelier than others that agree with them so far.
  void fit_integer(std::int64_t position, std::span<const Size> nearby) {
    const Column column = column_at(position);
    const auto near = std::ranges::find_if(nearby, [&](Size size) { return gives(size, column); });
    settle(position, near != nearby.end() ? *near : is_level(column) ? column[0] : as_any_formula(column), false);
  }

  void fit_argument(const ir::Argument& argument, ir::Sizes& nearby) {
    if (const auto* list = std::get_if<ir::Argument::List>(&argument.value)) {
      for (const ir::Argument& item : *list) fit_argument(item, nearby);
    } else if (const auto* ref = std::get_if<ir::ValueRef>(&argument.value)) {
      for (const Expression& size : open_.sizes[ref->id]) nearby.push_back(found_[size.value]);
    } else if (const auto* place = std::get_if<Expression>(&argument.value)) {
      // One that has not varied is more often a dimension's number or a stride than a size.
      fit_integer(place->value, is_level(column_at(place->value)) ? std::span<const Size>() : nearby);
      nearby.push_back(found_[place->value]);
    }
  }

  void fit_node(const ir::TraceNode& node) {
    ir::Sizes nearby;
    for (const ir::NamedArgument& argument : node.arguments) fit_argument(argument.value, nearby);
    const decompose::SizeRule* rule = decompose::find_size_rule(node.op);
    const auto by_rule = rule != nullptr ? result_sizes(*rule, FittedCall(*this, node)) : std::nullopt;
    std::size_t index = 0;
    const auto fit_result = [&](ir::ValueId id) {
      const std::vector<Expression>& sizes = open_.sizes[id];
      const bool has_rule = by_rule && index < by_rule->size() && (*by_rule)[index].size() == sizes.size();
      for (std::size_t d = 0; d < sizes.size(); ++d) {
        if (has_rule) nearby.insert(nearby.begin(), (*by_rule)[index][d]);
        fit_integer(sizes[d].value, nearby);
      }
      ++index;
    };
    for (const ir::Argument& result : node.results) for_each_value(result, fit_result);
  }

  const ir::Trace& open_;
  std::span<const ir::Shape> runs_;
  bool is_bold_;
  ir::Symbols symbols_;
  std::vector<ir::Shape> symbols_of_runs_;
  /// By position.
  ir::Sizes found_;
  /// The formulas so far, the simplest first.
  std::deque<Known> pool_;
};

}  // namespace

ir::Symbol symbol_like(std::int64_t example) {
  return {.highest = ir::Symbol::kNoLimit, .example = std::clamp<std::int64_t>(example, 1, ir::Symbol::kNoLimit)};
}

std::vector<ir::Expression> fit_integers(const ir::Trace& open, std::span<const ir::Shape> runs,
                                         std::span<const std::size_t> roots, bool guesses_boldly) {
  return Fitter(open, runs, roots, guesses_boldly).run();
}

}  // namespace kiln::runtime
