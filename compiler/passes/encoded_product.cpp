#include "compiler/passes/encoded_product.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

using ir::DType;
using ir::ScalarOp;
using ir::Size;
using ir::Sizes;
using ir::Value;

/// Up to this many rows wait for memory, and rounding them would only add a step.
constexpr std::int64_t kFewRows = 2;

/// Whether each run of `group` elements of `x` is such a run of its base too.
bool keeps_groups(Value x, std::int64_t group) {
  const auto is_multiple = [&](Size size) { return split(size, group).second == 0; };
  for (; x.node().is<ir::View>(); x = Value(x.graph(), x.node().operands[0])) {
    const ir::Placement layout = x.layout().coalesced();
    if (layout.sizes.empty() || layout.strides.back() != 1 || !is_multiple(layout.sizes.back()) ||
        !is_multiple(layout.offset) || !std::all_of(layout.strides.begin(), layout.strides.end() - 1, is_multiple)) {
      return false;
    }
  }
  return is_multiple(x.count());
}

/// The left factor in groups. A convolution's windows repeat their pixels, which are encoded only once.
class Groups {
 public:
  Groups(Value a, std::int64_t group) : a_(pad_to_multiple(a, group)), group_(group) {
    const Value base(a.graph(), a.graph().under_views(a_.id()));
    is_by_base_ =
        a.graph().strip.number == 0 && a_.count().typical() > base.count().typical() && keeps_groups(a_, group);
    const Value whole = is_by_base_ ? base : a_;
    elements_ = reshape(whole, {whole.count() / group, group});
  }

  /// [groups, group].
  [[nodiscard]] Value elements() const { return elements_; }

  /// From something with a row for each of those to [batch, m, groups of a row, its row].
  [[nodiscard]] Value by_row(Value encoded) const {
    const Sizes shape{a_.size(0), a_.size(1), a_.size(2) / group_, encoded.size(1)};
    return reshape(is_by_base_ ? with_views_of(a_, encoded, group_ / encoded.size(1).fixed()) : encoded, shape);
  }

 private:
  Value a_;
  Value elements_ = a_;
  std::int64_t group_;
  bool is_by_base_ = false;
};

/// Gives the factors one shape: [batches that share weights, batches of weights, m, n, groups, turns of a group].
class Tile {
 public:
  Tile(Value a, const EncodedMatrix& weights, const ir::Target& target)
      : width_(std::gcd(widest_tile(weights.format, target), weights.panels.size(3).fixed())),
        shape_{a.size(0) / weights.panels.size(0), weights.panels.size(0), a.size(1), weights.columns,
               ceil_div(a.size(2), weights.format.group)},
        words_(reshape(by_column(weights.panels, weights.columns),
                       {shape_[1], 1, shape_[3], shape_[4], words_in_group(weights.format)})) {
    if (weights.panels.size(3).fixed() < widest_tile(weights.format, target)) width_ = weights.panels.size(3).fixed();
  }

  /// From [batch, m, groups, turns].
  [[nodiscard]] Value left(Value x) const {
    return spread(reshape(x, {shape_[0], shape_[1], shape_[2], 1, shape_[4], x.size(3)}));
  }
  /// Some of the words of each group.
  [[nodiscard]] Value right(Size first, Size count) const { return spread(slice(words_, 4, first, count)); }

  [[nodiscard]] static Value dot(ScalarOp op, const std::vector<Value>& factors) {
    return in_tile(op, ir::traits(op).gives.value_or(DType::Int32), factors);
  }
  [[nodiscard]] static Value sum_in_groups(Value terms) {
    Sizes shape = terms.shape();
    shape.back() = 1;
    return make(ir::Reduce{ScalarOp::Add, terms.size(-1)}, shape, {terms});
  }
  [[nodiscard]] Value sum_of_groups(Value terms) const {
    return make(ir::Reduce{ScalarOp::Add, shape_[4], width_}, {shape_[0] * shape_[1], shape_[2], shape_[3]}, {terms});
  }

 private:
  [[nodiscard]] Value spread(Value x) const {
    Sizes shape = shape_;
    shape.push_back(x.size(-1));
    return broadcast_to(x, shape);
  }

  std::int64_t width_;
  Sizes shape_;
  Value words_;
};

Value times(Value a, Value b) { return in_tile(ScalarOp::Mul, DType::Float32, {a, b}); }
Value as_float(Value x) { return in_tile(ScalarOp::Cast, DType::Float32, {x}); }
Value from_bits(Value x) { return in_tile(ScalarOp::Bits, DType::Float32, {x}); }
Value with_number(ScalarOp op, Value x, std::int64_t number) {
  return in_tile(op, DType::Int32, {x, constant(x.graph(), number, DType::Int32, x.shape())});
}

Value sum_of_bytes(Value words) {
  constexpr std::int64_t kCentredOnes = static_cast<std::int32_t>(0x81818181);
  return reduce(ScalarOp::Add, pointwise(ScalarOp::DotCentredBytes, {words, kCentredOnes}), {-1});
}

/// The panels with 128 taken from each weight. That folds, and so costs a tile nothing.
Value with_signed_bytes(const EncodedMatrix& weights) {
  ir::Graph& graph = weights.panels.graph();
  const ir::Strip strip = std::exchange(graph.strip, {});
  const Value groups = split_dim(weights.panels, 2, weights.panels.size(2) / words_in_group(weights.format));
  const Value is_scale = equal(index_along(graph, groups.shape(), 3), 0);
  const Value flipped = pointwise(ScalarOp::Xor, {groups, std::int64_t{static_cast<std::int32_t>(0x80808080)}});
  const Value panels = reshape(stored(where(is_scale, groups, flipped)), weights.panels.shape());
  graph.strip = strip;
  return panels;
}

Value product_of_pairs(Value a, const Tile& tile, bool rounds_rows) {
  if (!rounds_rows) {
    const Value even = pad_to_multiple(a, 2);
    const Value pairs = split_dim(even, 2, even.size(2) / 2);
    const auto part = [&](std::int64_t i) { return tile.left(slice(pairs, 3, i, 1)); };
    return tile.sum_of_groups(Tile::dot(ScalarOp::DotWidePairs, {part(0), part(1), tile.right(0, 1)}));
  }
  const Groups pairs(a, 2);
  const Value rounded = storable(cast(pairs.elements(), DType::BFloat16));
  const Value words = make(a.graph(), {ir::Reinterpret{}, DType::Int32, {rounded.size(0), 1}, {rounded.id()}});
  return tile.sum_of_groups(Tile::dot(ScalarOp::DotPairs, {tile.left(pairs.by_row(words)), tile.right(0, 1)}));
}

Value product_of_bytes(Value a, const Tile& tile, std::int64_t group, const ir::Target& target) {
  const Groups groups(a, group);
  const auto [words, scales] = scaled_bytes(groups.elements());
  const auto left = [&](Value x) { return tile.left(groups.by_row(x)); };
  const ScalarOp op = target.byte_dot == ir::ByteDot::Unsigned ? ScalarOp::DotBytes
                      : target.byte_dot == ir::ByteDot::Signed ? ScalarOp::DotSignedBytes
                                                               : ScalarOp::DotCentredBytes;
  Value sums = Tile::sum_in_groups(Tile::dot(op, {left(words), tile.right(1, group / 4)}));
  if (op == ScalarOp::DotBytes) sums = in_tile(ScalarOp::Sub, DType::Int32, {sums, left(sum_of_bytes(words) * 128)});
  return tile.sum_of_groups(times(times(left(scales), from_bits(tile.right(0, 1))), as_float(sums)));
}

Value product_of_nibbles(Value a, const Tile& tile, std::int64_t group) {
  const Groups groups(a, group);
  const auto [words, scales] = scaled_bytes(groups.elements());
  const Value totals = cast(sum_of_bytes(words), DType::Float32) * scales;
  const std::int64_t turns = group / 8;
  const auto half = [&](std::int64_t i) { return tile.left(slice(groups.by_row(words), 3, i * turns, turns)); };
  const Value sums = Tile::sum_in_groups(Tile::dot(ScalarOp::DotNibbles, {half(0), half(1), tile.right(1, turns)}));

  const Value steps = from_bits(with_number(ScalarOp::And, tile.right(0, 1), ir::kHighHalf));
  const Value offsets = from_bits(with_number(ScalarOp::ShiftLeft, tile.right(0, 1), 16));
  return tile.sum_of_groups(in_tile(ScalarOp::MulAdd, DType::Float32,
                                    {as_float(sums), times(tile.left(groups.by_row(scales)), steps),
                                     times(tile.left(groups.by_row(totals)), offsets)}));
}

}  // namespace

std::int64_t widest_tile(const ir::WordFormat& format, const ir::Target& target) {
  // With scales, a tile holds each sum twice: within a group, and over the groups.
  // Narrow tiles of 16-byte vectors would load too much for each product.
  return (has_scales(format) && !target.multiplies_by_lane() ? 2 : target.vector_registers / 8) *
         target.lanes(DType::Float32);
}

Value encoded_product(Value a, EncodedMatrix weights, bool is_in_loop, const ir::Target& target) {
  const auto [encoding, group] = weights.format;
  if (encoding == ir::Encoding::Int8 && target.byte_dot == ir::ByteDot::Signed)
    weights.panels = with_signed_bytes(weights);
  const Tile tile(a, weights, target);
  if (encoding == ir::Encoding::Int8) return product_of_bytes(a, tile, group, target);
  if (encoding == ir::Encoding::Int4) return product_of_nibbles(a, tile, group);
  // Neither a loop nor a strip can hold a `Reinterpret`.
  const bool rounds_rows = encoding == ir::Encoding::BFloat16 && target.dots_pairs && !is_in_loop &&
                           a.graph().strip.number == 0 && a.size(1).typical() > kFewRows;
  return product_of_pairs(a, tile, rounds_rows);
}

}  // namespace kiln::passes
