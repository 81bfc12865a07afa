#include <algorithm>
#include <utility>

#include "compiler/ir/value.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

using ir::Placement;
using ir::Size;
using ir::Value;

/// Packing on every call pays only where this many rows use each panel.
constexpr std::int64_t kRowsWorthPacking = 16;

/// It does not depend on the rows, so plans for different batches share their packed weights.
std::int64_t tile_width(Size columns, ir::DType dtype, const ir::Target& target) {
  const std::int64_t widest = target.vector_registers / 8 * target.lanes(dtype);
  return columns.is_constant() ? std::min(widest, ir::round_up(columns.fixed(), target.lanes(dtype))) : widest;
}

/// Stores b, [batch, k, n], as [batch, n / width, k, width], so that a tile reads one run of memory. Returns it as
/// [batch, n, k].
Value in_panels(Value b, std::int64_t width) {
  const Size batch = b.size(0);
  const Size depth = b.size(1);
  const std::int64_t whole = b.size(2).fixed() / width;
  const std::int64_t rest = b.size(2).fixed() % width;
  const Placement panels = Placement::row_major({batch, ceil_div(b.size(2), width), depth, width});

  ir::Assemble op;
  std::vector<Value> operands;
  const auto place = [&](Value piece, Size offset) {
    op.pieces.push_back({piece.shape(), panels.strides, offset});
    operands.push_back(piece);
  };
  if (whole > 0) place(transpose(reshape(slice(b, 2, 0, whole * width), {batch, depth, whole, width}), 1, 2), 0);
  if (rest > 0) {
    const Size last = whole * panels.strides[1];
    place(unsqueeze(slice(b, 2, whole * width, rest), 1), last);
    place(constant(b.graph(), 0.0, b.dtype(), {batch, 1, depth, width - rest}), last + rest);
  }
  const Value packed = make(std::move(op), panels.sizes, operands);
  return slice(reshape(transpose(packed, 2, 3), {batch, panels.sizes[1] * width, depth}), 1, 0, b.size(2));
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
    const ir::Strip strip = std::exchange(a.graph().strip, {});
    const Value panels = in_panels(once_if_shared(b), width);
    a.graph().strip = strip;
    return dot(panels, width);
  }
  if (!is_in_strip) b = once_if_shared(b);
  return dot(transpose(runs_along(b, 2) ? b : stored(b), 1, 2), width);
}

}  // namespace

ir::Graph pack_contractions(const ir::Graph& graph, const ir::Target& target) {
  const std::vector<bool> foldable = find_foldable(graph);
  const std::vector<bool> repeated = find_repeated(graph);
  return rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId id) {
    if (!node.is<ir::MatMul>()) return result.add(std::move(node));
    const ir::NodeId right = graph.under_views(graph[id].operands[1]);
    // What every turn of a loop multiplies by is packed once, before the loop.
    const bool b_is_weight = foldable[right] || (repeated[id] && !repeated[right]);
    const Value a(result, node.operands[0]);
    const Value b(result, node.operands[1]);
    const std::int64_t parts = b_is_weight && node.strip.number == 0 ? depth_parts(a, b, target) : 1;
    const Size depth = a.size(2) / parts;
    const auto part = [&](std::int64_t i) {
      return contraction(slice(a, 2, i * depth, depth), slice(b, 1, i * depth, depth), b_is_weight, target);
    };
    Value sum = part(0);
    for (std::int64_t i = 1; i < parts; ++i) sum = part(i) + sum;
    return sum.id();
  });
}

}  // namespace kiln::passes
