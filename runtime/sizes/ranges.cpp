#include "runtime/sizes/ranges.h"

#include <algorithm>

#include "compiler/ir/open_sizes.h"
#include "compiler/ir/placement.h"
#include "runtime/sizes/describe.h"

namespace kiln::runtime {
namespace {

bool has_rank(const at::Tensor& tensor, std::size_t rank) {
  return tensor.defined() && !tensor.is_nested() && tensor.layout() == c10::kStrided && tensor.sizes().size() == rank;
}

bool is_confirmed(const ir::Trace& trace, std::span<const std::int64_t> symbols) {
  using Values = std::span<const std::int64_t>;
  return trace.confirmed.empty() ||
         std::binary_search(trace.confirmed.begin(), trace.confirmed.end(), symbols,
                            [](Values a, Values b) { return std::ranges::lexicographical_compare(a, b); });
}

}  // namespace

RangeFit::RangeFit(const ir::Trace& trace, std::span<const at::Tensor> inputs) : symbols(trace.symbols.size()) {
  if (inputs.size() != trace.inputs.size()) return;
  // A symbol takes its value from the first size that gives it.
  std::uint64_t is_bound = 0;
  bool is_in_range = true;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<ir::Expression>& sizes = trace.sizes[trace.inputs[i]];
    if (!has_rank(inputs[i], sizes.size())) return;
    for (std::int64_t d = 0; d < std::ssize(sizes); ++d) {
      if (sizes[d].kind == ir::Expression::Kind::Constant) continue;
      const auto found = ir::solve(sizes[d], inputs[i].sizes()[d]);
      if (!found || (is_bound >> found->symbol & 1U) != 0) continue;
      is_bound |= std::uint64_t{1} << found->symbol;
      symbols[found->symbol] = found->value;
      const ir::Symbol& symbol = trace.symbols[found->symbol];
      if (is_in_range && (found->value < symbol.lowest || found->value > symbol.highest)) {
        is_in_range = false;
        input = i;
        dimension = d;
      }
    }
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<ir::Expression>& sizes = trace.sizes[trace.inputs[i]];
    for (std::int64_t d = 0; d < std::ssize(sizes); ++d) {
      if (ir::evaluate(sizes[d], symbols) == inputs[i].sizes()[d]) continue;
      input = i;
      dimension = d;
      return;
    }
  }
  if (!is_in_range) {
    kind = Kind::OutOfRange;
  } else {
    const bool holds = ir::failed_condition(trace, symbols) == nullptr && is_confirmed(trace, symbols);
    kind = holds ? Kind::Within : Kind::Excluded;
  }
}

bool takes_shapes_of(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs) {
  if (guarded.trace.symbols.empty()) return std::ranges::equal(inputs, guarded.signature.inputs, has_shape);
  return has_dtypes(inputs, guarded.signature.inputs) && RangeFit(guarded.trace, inputs).kind == RangeFit::Kind::Within;
}

ir::InputSpec resized_spec(const ir::InputSpec& example, ir::Shape sizes) {
  const auto layout = ir::Placement::of({example.sizes, example.strides});
  ir::InputSpec spec{example.dtype, std::move(sizes), {}};
  spec.strides = ir::row_major_strides(spec.sizes);
  if (layout.is_row_major()) return spec;
  const ir::Shape order = layout.dimension_order();
  std::int64_t stride = 1;
  for (std::size_t place = order.size(); place-- > 0;) {
    spec.strides[order[place]] = stride;
    stride *= std::max<std::int64_t>(spec.sizes[order[place]], 1);
  }
  return spec;
}

std::vector<ir::InputSpec> wanted_specs(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs) {
  std::vector<ir::InputSpec> specs = guarded.signature.inputs;
  if (guarded.trace.symbols.empty()) return specs;
  for (std::size_t i = 0; i < specs.size(); ++i) specs[i] = resized_spec(specs[i], inputs[i].sizes().vec());
  return specs;
}

std::string describe_misfit(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs) {
  const ir::Trace& trace = guarded.trace;
  const RangeFit fit(trace, inputs);
  if (fit.kind == RangeFit::Kind::Excluded) {
    if (const ir::Expression* condition = ir::failed_condition(trace, fit.symbols)) {
      return "its trace holds only where " + ir::spell(*condition, trace.symbols);
    }
    std::string sizes;
    for (std::size_t s = 0; s < trace.symbols.size(); ++s) {
      sizes += c10::str(s == 0 ? "" : " and ", trace.symbols[s].name, " = ", fit.symbols[s]);
    }
    return "its trace was not confirmed for " + sizes +
           ". Make such a call before saving, or save with any_size=True (in C++, call declare_dynamic_sizes)";
  }
  if (fit.dimension < 0) return {};
  const ir::Expression& size = trace.sizes[trace.inputs[fit.input]][fit.dimension];
  const std::string place =
      c10::str("dimension ", fit.dimension, " of input ", leaf_names(guarded.signature.arguments)[fit.input]);
  if (fit.kind == RangeFit::Kind::OtherShape) return c10::str(place, " must be ", ir::spell(size, trace.symbols));
  return c10::str(place, " (", ir::spell(size, trace.symbols), ") is outside the declared range, ",
                  describe(trace.symbols[ir::solve(size, 0)->symbol]));
}

}  // namespace kiln::runtime
