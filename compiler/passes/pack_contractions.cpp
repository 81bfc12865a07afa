#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "compiler/passes/encoded_product.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

using ir::Size;
using ir::Value;

/// Packing on every call pays only where this many rows use each panel.
constexpr std::int64_t kRowsWorthPacking = 16;

/// It does not depend on the rows, so plans for different batches share their packed weights.
std::int64_t panel_width(Size columns, std::int64_t widest, std::int64_t lanes) {
  return columns.is_constant() ? std::min(widest, ir::round_up(columns.fixed(), lanes)) : widest;
}

std::int64_t tile_width(Size columns, ir::DType dtype, const ir::Target& target) {
  const std::int64_t lanes = target.lanes(widened(dtype));
  return panel_width(columns, target.vector_registers / 8 * lanes, lanes);
}

Value outside_strip(ir::Graph& graph, const std::function<Value()>& add_nodes) {
  const ir::Strip strip = std::exchange(graph.strip, {});
  const Value result = add_nodes();
  graph.strip = strip;
  return result;
}

/// Where `b` was widened from halves, those. A tile can widen them as it goes, and reads half as much.
Value as_stored(Value b) {
  const ir::Node& base = b.graph()[b.graph().under_views(b.id())];
  if (!base.is_cast() || !is_half(b.graph()[base.operands[0]].dtype)) return b;
  return with_views_of(b, Value(b.graph(), base.operands[0]));
}

/// Whether neighbours along `dim` are neighbours in memory, judged by the first two.
bool runs_along(Value x, std::int64_t dim) {
  if (!generally_at_most(2, x.size(dim))) return false;
  for (std::int64_t d = 0; d < x.rank(); ++d) x = slice(x, d, 0, d == dim ? 2 : 1);
  return !x.node().is<ir::Constant>() && x.layout().strides[dim] == 1;
}

Value once_if_shared(Value b) { return b.size(0) != 1 && b.layout().strides[0] == 0 ? slice(b, 0, 0, 1) : b; }

/// Into how many parts to cut the sum, so that a panel and the next, which is fetched meanwhile, stay in the cache
/// while the rows pass. A part is a whole number of the outermost runs that `a`'s depth is made of.
std::int64_t depth_parts(Value a, Value b, const ir::Target& target) {
  if (!a.size(2).is_constant()) return 1;
  const std::int64_t depth = a.size(2).fixed();
  const std::int64_t panel_bytes = depth * tile_width(b.size(2), b.dtype(), target) * ir::size_of(b.dtype());
  const std::int64_t wanted = ir::ceil_div(panel_bytes, target.l2_bytes * 2 / 5);
  if (wanted == 1) return 1;
  const ir::Sizes runs = Value(a.graph(), a.graph().under_reshapes(a.id())).layout().coalesced().sizes;
  std::int64_t outermost = depth;
  for (auto run = runs.rbegin(); run != runs.rend() && run->is_constant() && *run < outermost; ++run) {
    if (outermost % run->fixed() != 0) return 1;
    outermost /= run->fixed();
  }
  for (std::int64_t parts = wanted; parts <= 2 * wanted; ++parts) {
    if (outermost % parts == 0) return parts;
  }
  return 1;
}

Value contraction(Value a, Value b, bool b_is_weight, const ir::Target& target) {
  const std::int64_t rows = a.size(1).typical();
  const Size columns = b.size(2);
  const auto dot = [&](Value by_column, std::int64_t width) {
    const Size batch = by_column.size(0);
    const Value left = reshape(a, {a.size(0) / batch, batch, a.size(1), 1, a.size(2)});
    return reshape(contract(left, unsqueeze(by_column, 1), 1, width), {a.size(0), a.size(1), columns});
  };

  // With one column, or with few rows against a b that lies by columns, the lanes run along k instead.
  if (columns == 1 || (!b_is_weight && rows < 4 && runs_along(b, 1))) return dot(transpose(b, 1, 2), 0);

  const std::int64_t width = tile_width(columns, a.dtype(), target);
  const bool fits_cache = (b.size(1) * columns).typical() * ir::size_of(b.dtype()) <= target.l1_bytes;
  const bool is_in_strip = a.graph().strip.number != 0;
  if (columns.is_constant() && (b_is_weight || (rows >= kRowsWorthPacking && !fits_cache && !is_in_strip))) {
    const Value packed = once_if_shared(b_is_weight ? as_stored(b) : b);
    return dot(outside_strip(a.graph(), [&] { return by_column(to_panels(packed, width), columns); }), width);
  }
  if (rows < kRowsWorthPacking && runs_along(as_stored(b), 2)) b = as_stored(b);
  if (!is_in_strip) b = once_if_shared(b);
  return dot(transpose(runs_along(b, 2) ? b : stored(b), 1, 2), width);
}

/// Whether `b` would have to be transposed on every call, and it is cheaper to transpose `a` and the result.
bool is_better_turned(Value a, Value b, const ir::Target& target) {
  const std::int64_t rows = a.size(1).typical();
  const std::int64_t depth = a.size(2).typical();
  const std::int64_t columns = b.size(2).typical();
  return a.size(0) == b.size(0) && a.dtype() == b.dtype() && is_float(a.dtype()) && a.graph().strip.number == 0 &&
         2 * rows >= target.lanes(a.dtype()) && rows * (depth + columns) < depth * columns && !runs_along(b, 2);
}

Value in_parts(Value a, Value b, bool b_is_weight, const ir::Target& target) {
  if (!b_is_weight && is_better_turned(a, b, target))
    return stored(transpose(contraction(transpose(b, 1, 2), transpose(a, 1, 2), false, target), 1, 2));
  const bool is_packed = b_is_weight || (a.size(0) == 1 && a.size(1).typical() >= kRowsWorthPacking);
  const std::int64_t parts = is_packed && a.graph().strip.number == 0 ? depth_parts(a, as_stored(b), target) : 1;
  const Size depth = a.size(2) / parts;
  const auto part = [&](std::int64_t i) {
    return contraction(slice(a, 2, i * depth, depth), slice(b, 1, i * depth, depth), b_is_weight, target);
  };
  Value sum = part(0);
  for (std::int64_t i = 1; i < parts; ++i) sum = part(i) + sum;
  return sum;
}

std::optional<EncodedMatrix> encoded(Value b, const ir::MatMul& op, ir::Encoding encoding, const ir::Target& target) {
  if (encoding == ir::Encoding::None || !op.may_encode || b.dtype() != ir::DType::Float32) return std::nullopt;
  const auto format = format_for(encoding, b.size(2).fixed(), b.size(1).fixed(), op.channels);
  if (!format) return std::nullopt;
  const std::int64_t width = panel_width(b.size(2), widest_tile(*format, target), target.lanes(b.dtype()));
  const auto panels = [&] { return encode(transpose(once_if_shared(b), 1, 2), *format, width); };
  return EncodedMatrix{outside_strip(b.graph(), panels), *format, b.size(2)};
}

/// The `Decoded` node of which `b` is the transpose, or -1.
ir::NodeId decoded_under(const ir::Graph& graph, ir::NodeId b) {
  const auto* view = graph[b].as<ir::View>();
  if (view == nullptr || !graph[graph[b].operands[0]].is<ir::Decoded>()) return -1;
  const ir::Sizes& shape = graph[graph[b].operands[0]].shape;
  return view->layout == ir::Placement{{1, shape[1], shape[0]}, {0, 1, shape[1]}, 0} ? graph[b].operands[0] : -1;
}

}  // namespace

ir::Graph pack_contractions(const ir::Graph& graph, const ir::Target& target) {
  const std::vector<bool> foldable = find_foldable(graph);
  const std::vector<bool> repeated = find_repeated(graph);
  const std::vector<ir::Encoding> encodings = find_encodings(graph);
  std::map<ir::NodeId, EncodedMatrix> given;
  return rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId id) {
    if (const auto* op = node.as<ir::Decoded>()) {
      const Value panels(result, node.operands[0]);
      given.emplace(id, EncodedMatrix{panels, op->format, node.shape[0]});
      return storable(decode(panels, op->format, node.shape[0], node.shape[1])).id();
    }
    const auto* op = node.as<ir::MatMul>();
    if (op == nullptr) return result.add(std::move(node));
    const Value a(result, node.operands[0]);
    const Value b(result, node.operands[1]);
    const ir::NodeId old_b = graph[id].operands[1];
    const auto as_given = given.find(decoded_under(graph, old_b));
    const auto weights = as_given != given.end() ? as_given->second : encoded(b, *op, encodings[old_b], target);
    if (weights) return encoded_product(a, *weights, repeated[id], target).id();
    if (encodings[old_b] == ir::Encoding::LosslessFloat16 && op->may_encode && !target.is_bare_sse2()) {
      const auto narrowed = [&] { return cast(cast(b, ir::DType::Float16), b.dtype()); };
      return in_parts(a, outside_strip(result, narrowed), /*b_is_weight=*/true, target).id();
    }
    // What every turn of a loop multiplies by is packed once, before the loop.
    const ir::NodeId right = graph.under_views(old_b);
    return in_parts(a, b, foldable[right] || (repeated[id] && !repeated[right]), target).id();
  });
}

}  // namespace kiln::passes
