#include "runtime/sizes/ranges.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "compiler/ir/identical.h"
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

bool takes_shapes(const ir::GuardedTrace& guarded, std::span<const ir::Shape> shapes) {
  if (guarded.trace.symbols.empty()) return std::ranges::equal(shapes, example_shapes(guarded.signature));
  const at::Tensor element = at::empty({});
  std::vector<at::Tensor> inputs;
  for (const ir::Shape& shape : shapes) inputs.push_back(element.expand(shape));
  return RangeFit(guarded.trace, inputs).kind == RangeFit::Kind::Within;
}

std::vector<ir::Shape> example_shapes(const ir::Signature& signature) {
  std::vector<ir::Shape> shapes(signature.inputs.size());
  std::ranges::transform(signature.inputs, shapes.begin(), &ir::InputSpec::sizes);
  return shapes;
}

bool is_same_kind(const ir::Signature& a, const ir::Signature& b) {
  const auto is_same_type = [](const ir::InputSpec& x, const ir::InputSpec& y) {
    return x.dtype == y.dtype && x.sizes.size() == y.sizes.size();
  };
  return a.training == b.training && a.default_dtype == b.default_dtype && a.autocast == b.autocast &&
         std::ranges::equal(a.inputs, b.inputs, is_same_type) && ir::identical(a.arguments, b.arguments);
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

std::vector<ir::InputSpec> dense_specs(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs) {
  std::vector<ir::InputSpec> specs = wanted_specs(guarded, inputs);
  const auto has_an_order = [&](ir::ValueId output) { return guarded.trace.sizes[output].size() > 1; };
  if (guarded.trace.symbols.empty() || std::ranges::none_of(guarded.trace.outputs, has_an_order)) return specs;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const ir::InputSpec own = spec_of(inputs[i]);
    // A dimension that is broadcast has no place in the order.
    if (std::ranges::count(own.strides, 0) > 0) continue;
    if (ir::InputSpec dense = resized_spec(own, own.sizes); !lie_alike(dense, specs[i])) specs[i] = std::move(dense);
  }
  return specs;
}

bool lie_alike(const ir::InputSpec& a, const ir::InputSpec& b) {
  for (std::size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.sizes[d] != 1 && a.strides[d] != b.strides[d]) return ir::element_count(a.sizes) == 0;
  }
  return true;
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
