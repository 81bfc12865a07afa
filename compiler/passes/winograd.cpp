#include "compiler/passes/winograd.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace kiln::passes {
namespace {

using Line = std::vector<Value>;
using Transform = std::function<Line(const Line&)>;

// The method evaluates polynomials at 0, at each of these numbers and its negative, and at infinity. For m = 4 they
// are exact in binary, and lose far less to rounding than 1 and 2 do.
constexpr double kNear = 0.625;
constexpr double kFar = 1.5;

std::vector<double> finite_points(std::int64_t tile) {
  return tile == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, kNear, -kNear, kFar, -kFar};
}

/// For each point, the polynomial that vanishes at all the others, with the line's elements in place of the powers.
Line transform_input(const Line& d) {
  if (d.size() == 4) return {d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]};
  const auto both_pairs = [&](std::size_t i) {
    return mul_add(d[i], kNear * kNear * kFar * kFar, mul_add(d[i + 2], -(kNear * kNear + kFar * kFar), d[i + 4]));
  };
  Line result{both_pairs(0)};
  for (const auto& [point, other] : {std::pair(kNear, kFar), std::pair(kFar, kNear)}) {
    const Value even = mul_add(d[2], -other * other, d[4]);
    const Value odd = mul_add(d[1], -other * other, d[3]);
    result.insert(result.end(), {mul_add(odd, point, even), mul_add(odd, -point, even)});
  }
  result.push_back(both_pairs(1));
  return result;
}

/// The filter's polynomial at each point, over Lagrange's denominator there.
Line transform_filter(const Line& g, std::int64_t tile) {
  Line result;
  for (const double point : finite_points(tile)) {
    double denominator = 1;
    for (const double other : finite_points(tile)) denominator *= other == point ? 1 : point - other;
    result.push_back((point == 0 ? g[0] : mul_add(mul_add(g[2], point, g[1]), point, g[0])) * (1 / denominator));
  }
  result.push_back(g[2]);
  return result;
}

/// Output `k` sums the products, each times its point to the power `k`.
Line transform_output(const Line& m) {
  if (m.size() == 4) return {m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]};
  const Value near_sum = m[1] + m[2];
  const Value near_difference = m[1] - m[2];
  const Value far_sum = m[3] + m[4];
  const Value far_difference = m[3] - m[4];
  return {m[0] + near_sum + far_sum, mul_add(far_difference, kFar, near_difference * kNear),
          mul_add(far_sum, kFar * kFar, near_sum * (kNear * kNear)),
          mul_add(far_difference, std::pow(kFar, 3), mul_add(near_difference, std::pow(kNear, 3), m[5]))};
}

/// Applies `transform` down the columns and then along the rows of the squares in `x`'s last two dimensions. The
/// elements of the new squares, row by row, are the result's first dimension.
Value transform_squares(Value x, const Transform& transform) {
  std::vector<Line> columns;
  for (std::int64_t j = 0; j < x.size(-1); ++j) {
    Line column;
    for (std::int64_t i = 0; i < x.size(-2); ++i) column.push_back(select(select(x, -1, j), -1, i));
    columns.push_back(transform(column));
  }
  Line elements;
  for (std::size_t i = 0; i < columns.front().size(); ++i) {
    Line row;
    for (const Line& column : columns) row.push_back(column[i]);
    for (const Value& element : transform(row)) elements.push_back(element);
  }
  return stack(elements);
}

/// Stores [batch, tiles, channels] with a cache line between the points that make up the batch. A transform touches all
/// of them at once, and a power of two between them would put them all in one set of the cache.
Value stored_apart(Value x) {
  constexpr std::int64_t kLine = ir::kCacheLineBytes / sizeof(float);
  const Size stride = ir::round_up(x.size(-2) * x.size(-1), 2 * kLine) + kLine;
  const Sizes shape{ir::count_of({x.shape().begin(), x.shape().end() - 2}), x.size(-2), x.size(-1)};
  const ir::Placement layout{shape, {stride, x.size(-1), 1}, 0};
  return view(make(ir::Assemble{{layout}}, {shape[0] * stride}, {reshape(x, shape)}), layout);
}

/// How many rows of tiles a thread takes from the first transform to the last, in its own cache; or nothing, where the
/// filters would not stay there, and had better pass by once.
std::optional<Size> rows_in_a_task(Size down, Size across, std::int64_t filter_bytes, const ir::Target& target) {
  constexpr std::int64_t kEnoughTiles = 12;
  if (filter_bytes > target.l2_bytes * 2 / 3) return std::nullopt;
  std::int64_t rows = 1;
  while (down.is_constant() && rows < down && (rows * across.typical() < kEnoughTiles || down % rows != 0)) ++rows;
  return rows * across.typical() >= kEnoughTiles / 2 ? std::optional<Size>(rows) : std::nullopt;
}

/// Whether a value in each band of `rows` rows of tiles would spoil its neighbours.
/// `gain` is [channels, 1, 1]: the weight of each channel's squares in a block's power.
///
/// An output's rounding error goes with the largest value in its tile, and should go with those in its 3 x 3 window. A
/// tile is made of 2 x 2 blocks, and each window holds a whole one, so it is enough that a tile's blocks are alike.
Value spoiled_bands(Value image, Value gain, std::int64_t tile, Size rows, Size bands, const Sizes& positions) {
  // In a trained ResNet, the blocks of a tile seldom differ by a factor of 10.
  constexpr double kLargestRatio = 16;
  const std::int64_t half = tile / 2;
  const Size across = (image.size(2) - 2) / tile;
  const Sizes blocks{bands * rows * half + 1, across * half + 1};
  const auto in_bands = [&](Value x) {
    return move_dim(windows_of(x, 1, {{rows * half + 1}, {rows * half}, {1}, {bands}}), -1, 2);
  };

  // A block's power is the mean square of the outputs that pixels like its own would give. Weights that are not finite
  // leave no power finite, and neither do values that could overflow in a transform.
  const Value pixels = in_bands(windows_of(image, 1, {{2, 2}, {2, 2}, {1, 1}, blocks}));
  const Value power = reshape(reduce(ScalarOp::Add, reduce(ScalarOp::Add, pixels * pixels, {5, 6}) * gain, {4}),
                              {image.size(0), bands, rows * half + 1, blocks[1]});

  // Zeros have no scale, so a tile with a block of them is held to the error of outputs of size 1; or to nothing, where
  // they only fill the last tiles up. Both are negative here, so that they never count as a tile's strongest block.
  const auto is_in_a_window = [&](std::int64_t d) {
    const Value place = in_bands(index_along(image.graph(), {1, blocks[0], blocks[1]}, d + 1));
    return less_equal(cast(broadcast_to(place, power.shape()), DType::Int32), positions[d] / 2);
  };
  const Value of_zeros =
      where(is_in_a_window(0) & is_in_a_window(1), -1, constant(image.graph(), -ir::kInfinity, image.dtype()));
  const Value marked = stored(where(equal(power, 0), of_zeros, where(is_nan(power), ir::kInfinity, power)));

  const Value by_tile = windows_of(marked, 2, {Sizes(2, half + 1), Sizes(2, half), {1, 1}, {rows, across}});
  const Value strongest = reduce(ScalarOp::Larger, by_tile, {4, 5});
  const Value weakest = -reduce(ScalarOp::Larger, -abs(by_tile), {4, 5});
  return reduce(ScalarOp::Or, less_equal(weakest * (kLargestRatio * kLargestRatio), strongest), {2, 3});
}

}  // namespace

std::int64_t winograd_tile(const Sizes& shape, std::int64_t input_channels, const Tuning& tuning) {
  const ir::Shape output{tuning.batch_varies ? 1 : shape[0].typical(), shape[1].typical(), shape[2].typical(),
                         shape[3].typical()};
  const std::int64_t lanes = tuning.target.lanes(DType::Float32);
  if (input_channels < lanes || output[3] < lanes) return 0;

  // In the time of one vector multiply-add: a weight from memory, and one point of one vector through a transform.
  constexpr double kWeightCost = 2;
  constexpr double kTransformCost = 12;
  const auto pairs = static_cast<double>(input_channels * output[3]);
  // The transformed filters are kept. Where they are large, each of their weights must also save this much on a call.
  constexpr double kMemoryCost = 8;
  constexpr double kPairsInALargeFilter = 1 << 19;
  const double memory = pairs < kPairsInALargeFilter ? 0 : pairs * kMemoryCost;
  const auto cost = [&](std::int64_t tile) {
    const auto points = static_cast<double>((tile + 2) * (tile + 2));
    const auto tiles = static_cast<double>(output[0] * ir::ceil_div(output[1], tile) * ir::ceil_div(output[2], tile));
    const double products = points * tiles * pairs / static_cast<double>(lanes);
    const double weights = points * pairs * kWeightCost;
    const double vectors =
        tile == 1 ? 0 : static_cast<double>(ir::ceil_div(input_channels, lanes) + ir::ceil_div(output[3], lanes));
    return std::max(products, weights) + std::min(products, weights) / 4 + points * tiles * vectors * kTransformCost +
           (points - 9) * memory;
  };
  // The plain method is the case of one output and nine products. It is more exact, so it wins a near tie.
  const std::int64_t best = cost(4) < cost(2) ? 4 : 2;
  return cost(best) < 0.85 * cost(1) ? best : 0;
}

Winograd winograd_convolution(Value image, Value weight, std::int64_t tile, const Sizes& positions,
                              const ir::Target& target) {
  const std::int64_t side = tile + 2;
  const Size batch = image.size(0);
  const Size down = (image.size(1) - 2) / tile;
  const Size across = (image.size(2) - 2) / tile;
  const Size channels = weight.size(0);

  const Value squares = windows_of(image, 1, {{side, side}, {tile, tile}, {1, 1}, {down, across}});
  // With the output channels innermost, the transform loads whole vectors, and is several times as quick to compile.
  const Value by_tap = permute(stored(permute(weight, {2, 3, 1, 0})), {3, 2, 0, 1});
  const Value filters = transform_squares(by_tap, [&](const Line& g) { return transform_filter(g, tile); });
  const Value gain =
      reshape(reduce(ScalarOp::Add, weight * weight, {0, 2, 3}), {weight.size(1), 1, 1}) / (4 * channels);
  const Value transformed = transform_squares(squares, transform_input);

  const std::optional<Size> rows = rows_in_a_task(down, across, filters.node().bytes().typical(), target);
  const Size tasks = rows ? batch * (down / *rows) : 1;
  const Size tiles = rows ? *rows * across : batch * down * across;
  const ir::StripScope strip(image.graph(), rows ? std::optional(tasks) : std::nullopt);
  // Within the strip, so that the image comes from memory once for both the check and the transform.
  const Value spoiled = spoiled_bands(image, gain, tile, rows.value_or(down), rows ? down / *rows : 1, positions);
  const Value inputs = stored_apart(transpose(reshape(transformed, {side * side, tasks, tiles, image.size(3)}), 0, 1));
  const Value products = stored_apart(matmul(inputs, transpose(filters, 1, 2), {.may_encode = false}));

  const Value by_tile = permute(reshape(products, {tasks, side, side, tiles, channels}), {0, 3, 4, 1, 2});
  const Value outputs =
      reshape(transform_squares(by_tile, transform_output), {tile, tile, batch, down, across, channels});
  image.graph().strip = {};
  return {reshape(permute(outputs, {2, 3, 0, 4, 1, 5}), {batch, down * tile, across * tile, channels}),
          storable(reduce(ScalarOp::Or, spoiled, {0, 1}))};
}

}  // namespace kiln::passes
