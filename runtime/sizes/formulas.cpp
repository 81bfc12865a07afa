#include "runtime/sizes/formulas.h"

#include <algorithm>
#include <bit>

#include "compiler/ir/identical.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/open_sizes.h"
#include "runtime/sizes/fitter.h"

namespace kiln::runtime {
namespace {

/// Calls `visit(argument)` for each argument of the trace that is no list, and each item of those that are.
template <typename Trace, typename Visit>
void for_each_item(Trace& trace, const Visit& visit) {
  const auto walk = [&](const auto& self, auto& argument) -> void {
    auto* list = std::get_if<ir::Argument::List>(&argument.value);
    if (list == nullptr) return visit(argument);
    for (auto& item : *list) self(self, item);
  };
  for (auto& node : trace.nodes) {
    for (auto& argument : node.arguments) walk(walk, argument.value);
  }
}

}  // namespace

ir::Shape integers_of(const ir::Recording& recording) {
  ir::Shape integers;
  for (const ir::ObservedValue& value : recording.values)
    integers.insert(integers.end(), value.layout.sizes.begin(), value.layout.sizes.end());
  for_each_item(recording.trace, [&](const ir::Argument& item) {
    if (const auto* integer = std::get_if<std::int64_t>(&item.value)) integers.push_back(*integer);
  });
  return integers;
}

ir::Trace open_trace_of(const ir::Recording& recording) {
  ir::Trace trace = recording.trace;
  std::int64_t position = 0;
  const auto next = [&] { return ir::Expression{ir::Expression::Kind::Symbol, position++}; };
  for (const ir::ObservedValue& value : recording.values)
    std::ranges::generate(trace.sizes.emplace_back(value.layout.sizes.size()), next);
  for_each_item(trace, [&](ir::Argument& item) {
    if (std::holds_alternative<std::int64_t>(item.value)) item.value = next();
  });
  return trace;
}

std::optional<Formulas> Formulas::fit(const ir::Trace& open, std::span<const ir::Shape> runs, Symbols symbols) {
  constexpr std::size_t kMostRoots = 32;
  Formulas result;
  std::vector<ir::Expression> formulas;
  while (formulas.empty()) {
    try {
      formulas = fit_integers(open, runs, result.roots_, /*guesses_boldly=*/symbols == Symbols::InputSizes);
    } catch (const Unexplained& unexplained) {
      if (result.roots_.size() == kMostRoots || (symbols == Symbols::InputSizes && !unexplained.is_given))
        return std::nullopt;
      result.roots_.push_back(unexplained.position);
    } catch (const ir::InternalError&) {
      return std::nullopt;
    }
    if (result.roots_.empty()) return std::nullopt;
  }

  for (const ir::Expression& formula : formulas) {
    result.chosen_.push_back(std::ranges::find(result.distinct_, formula) - result.distinct_.begin());
    if (result.chosen_.back() == result.distinct_.size()) result.distinct_.push_back(formula);
  }
  result.trace_ = open;
  for (const std::size_t root : result.roots_) result.trace_.symbols.push_back(symbol_like(runs.front()[root]));
  for (std::vector<ir::Expression>& sizes : result.trace_.sizes) {
    for (ir::Expression& size : sizes) size = formulas[size.value];
  }
  for_each_item(result.trace_, [&](ir::Argument& item) {
    const auto* place = std::get_if<ir::Expression>(&item.value);
    if (place == nullptr) return;
    const ir::Expression& formula = formulas[place->value];
    item = formula.kind == ir::Expression::Kind::Constant ? ir::Argument{formula.value} : ir::Argument{formula};
  });
  return result;
}

ir::Shape Formulas::symbols_in(std::span<const std::int64_t> run) const {
  ir::Shape symbols(roots_.size());
  std::ranges::transform(roots_, symbols.begin(), [&](std::size_t root) { return run[root]; });
  return symbols;
}

bool Formulas::explain(std::span<const std::int64_t> run) const {
  if (run.size() != chosen_.size()) return false;
  const auto values = ir::specialize(distinct_, symbols_in(run));
  return values && std::ranges::equal(chosen_, run, {}, [&](std::size_t place) { return (*values)[place]; });
}

std::uint64_t arrangement_of(const ir::Recording& recording) {
  std::uint64_t digest = 0;
  const auto add = [&](std::uint64_t word) { digest = (std::rotl(digest, 5) ^ word) * 0x9e3779b97f4a7c15; };
  for (const ir::ObservedValue& value : recording.values) {
    add(value.storage + 1);
    const ir::Layout& layout = value.layout;
    for (std::size_t d = 0; d < layout.sizes.size(); ++d) {
      for (std::size_t outer = 0; outer < d; ++outer) {
        if (layout.sizes[outer] > 1 && layout.sizes[d] > 1 && layout.strides[outer] < layout.strides[d])
          add(~(outer << 8 | d));
      }
    }
  }
  return digest;
}

bool is_instance_of(const ir::Recording& recording, const ir::Trace& symbolic, std::span<const std::int64_t> symbols) {
  const auto is_node = [&](const ir::TraceNode& node, const ir::TraceNode& general) {
    const auto expected = ir::specialize(general, symbols);
    return expected && ir::identical(*expected, node);
  };
  const auto has_sizes = [&](const ir::ObservedValue& value, const std::vector<ir::Expression>& sizes) {
    return ir::specialize(sizes, symbols) == value.layout.sizes;
  };
  const ir::Trace& trace = recording.trace;
  return trace.inputs == symbolic.inputs && trace.captures == symbolic.captures && trace.outputs == symbolic.outputs &&
         std::ranges::equal(recording.values, symbolic.sizes, has_sizes) &&
         std::ranges::equal(trace.nodes, symbolic.nodes, is_node);
}

}  // namespace kiln::runtime
