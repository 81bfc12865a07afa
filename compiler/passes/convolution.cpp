#include <algorithm>

#include "compiler/ir/panels.h"
#include "compiler/passes/layers.h"
#include "compiler/passes/winograd.h"

namespace kiln::passes {
namespace {

/// An image with no more channels than this is read where it lies: a copy would cost more than its strides do.
constexpr std::int64_t kFewChannels = 4;

/// `image` is [batch, spatial..., channels]. Returns it with the zeros around it that the windows reach.
Value padded_image(Value image, const Sizes& padding, const ir::Windows& windows) {
  const auto rank = std::ssize(windows.kernel);
  Sizes before(rank + 2, 0);
  Sizes after(rank + 2, 0);
  for (std::int64_t d = 0; d < rank; ++d) {
    before[d + 1] = padding[d];
    after[d + 1] = overhang(windows, d, before[d + 1], image.size(d + 1));
  }
  const bool pads = before != Sizes(rank + 2, 0) || after != before;
  if (image.size(-1).typical() <= kFewChannels) return pad(image, before, after, 0.0);
  return pads || image.layout().strides.back() != 1 ? pad_row_major(image, before, after, 0.0) : image;
}

/// Each output channel sums one input channel, so the lanes run along the channels of both.
Value depthwise(Value patches, Value weight, const ir::Target& target) {
  const std::int64_t spatial = weight.rank() - 2;
  const Value by_channel = move_dim(stored(move_dim(select(weight, 1, 0), 0, -1)), -1, 0);
  const std::int64_t lanes = target.lanes(weight.dtype());
  const std::int64_t channels = weight.size(0).typical();
  return contract(patches, by_channel, spatial,
                  channels < lanes ? 0 : std::min(2 * lanes, ir::round_up(channels, lanes)));
}

/// A product of matrices, whose left one is a view of the image: no patch is ever copied.
Value dense(Value patches, Value weight, std::int64_t groups, bool may_encode = false) {
  const std::int64_t channel_dim = weight.rank() - 1;
  const Size depth = weight.count() / weight.size(0);
  const Value grouped =
      move_dim(move_dim(split_dim(patches, channel_dim, groups), channel_dim + 1, -1), channel_dim, 0);
  const Value rows = reshape(grouped, {groups, grouped.count() / groups / depth, depth});
  const Value columns = reshape(move_dim(weight, 1, -1), {groups, weight.size(0) / groups, depth});
  const ir::MatMul op{may_encode, may_encode ? weight.size(1).fixed() : 0};
  const Value product = transpose(matmul(rows, transpose(columns, 1, 2), op), 0, 1);

  Sizes shape(patches.shape().begin(), patches.shape().begin() + channel_dim);
  shape.push_back(weight.size(0));
  return reshape(storable(product), shape);
}

bool is_folded(Value weight) {
  const ir::Graph& graph = weight.graph();
  ir::NodeId base = graph.under_views(weight.id());
  while (graph[base].is_cast()) base = graph.under_views(graph[base].operands[0]);
  const auto* source = graph[base].as<ir::Source>();
  return source != nullptr && source->foldable;
}

/// Winograd's method needs weights that are transformed once, not on every call.
bool allows_winograd(const ir::Convolution& op, Value weight, const ir::Windows& windows) {
  return is_folded(weight) && weight.dtype() == DType::Float32 && op.groups == 1 && windows.kernel == Sizes{3, 3} &&
         op.stride == Sizes{1, 1} && op.dilation == Sizes{1, 1};
}

/// Leaves out of `windows` the taps that meet nothing but padding, as most do on an image of one pixel. Returns the
/// first that is left in each dimension.
Sizes trim_taps(ir::Windows& windows, Sizes& padding, Value image) {
  Sizes firsts(padding.size(), 0);
  for (std::size_t d = 0; d < padding.size(); ++d) {
    const Size size = image.shape()[d + 1];
    if (!size.is_constant() || !windows.positions[d].is_constant()) continue;
    const Size reach = (windows.positions[d] - 1) * windows.stride[d];
    const Size first = min(max(ceil_div(padding[d] - reach, windows.dilation[d]), 0), padding[d] / windows.dilation[d]);
    const Size end = min((size - 1 + padding[d]) / windows.dilation[d] + 1, windows.kernel[d]);
    if (end <= first) continue;
    firsts[d] = first;
    windows.kernel[d] = end - first;
    padding[d] -= first * windows.dilation[d];
  }
  return firsts;
}

/// Into how many parts to cut a sum over the pixels of a batch, so that each part's factors stay in the cache and the
/// threads have tasks. Each part takes whole images.
Size parts_of_batch(Size batch, Size pixels, Size results) {
  constexpr std::int64_t kEnoughPixels = 512;
  constexpr std::int64_t kMostResults = 1 << 17;
  if (results.typical() > kMostResults) return 1;
  const std::int64_t wanted = ir::ceil_div(kEnoughPixels, pixels.typical());
  if (!batch.is_constant()) return wanted <= 2 ? batch : 1;
  std::int64_t images = std::min(wanted, batch.fixed());
  while (batch % images != 0) ++images;
  return batch / images;
}

bool is_encoded(Value filters, std::int64_t groups, ir::Encoding encoding, const ir::Target& target) {
  if (!may_round(encoding, target)) return false;
  const std::int64_t count = filters.size(0).fixed();
  return format_for(encoding, count / groups, filters.count().fixed() / count, filters.size(1).fixed()).has_value();
}

}  // namespace

Value expand(ir::Convolution op, const Sizes& shape, const std::vector<Value>& operands, ir::Encoding of_filters,
             const Tuning& tuning) {
  const Value image = operands[0];
  Value filters = operands[1];
  const Sizes positions(shape.begin() + 1, shape.end() - 1);
  ir::Windows windows{{filters.shape().begin() + 2, filters.shape().end()}, op.stride, op.dilation, positions};
  if (!is_folded(filters)) {
    const Sizes firsts = trim_taps(windows, op.padding, image);
    for (std::int64_t d = 0; d < std::ssize(firsts); ++d) filters = slice(filters, d + 2, firsts[d], windows.kernel[d]);
  }
  Sizes by_filter(filters.rank(), 1);
  by_filter[0] = shape.back();
  const Value weight = operands.size() > 2 ? filters * reshape(operands[2], by_filter) : filters;
  const auto scaled = [&](Value product) { return operands.size() > 2 ? product * operands[2] : product; };
  if (is_encoded(filters, op.groups, of_filters, tuning.target)) {
    const Value padded = storable(padded_image(image, op.padding, windows));
    return scaled(dense(windows_of(padded, 1, windows), filters, op.groups, /*may_encode=*/true));
  }

  // An image's few channels fill no group of integers.
  if (may_round(of_filters, tuning.target) && op.groups == 1 && filters.size(1) > 1 &&
      filters.dtype() == DType::Float32) {
    const auto factor = [&](Value x, std::int64_t dim, bool once) {
      return tuning.target.dots_pairs ? pairs_along(x, dim, once) : rounded_as_pairs(x);
    };
    const Value padded = padded_image(factor(image, -1, /*once=*/false), op.padding, windows);
    return scaled(dense(windows_of(padded, 1, windows), factor(filters, 1, /*once=*/true), 1));
  }

  const std::int64_t tile = tuning.winograd && allows_winograd(op, filters, windows)
                                ? winograd_tile(shape, image.size(3).typical(), tuning)
                                : 0;
  if (tile == 0) {
    const Value patches = windows_of(padded_image(image, op.padding, windows), 1, windows);
    const bool is_depthwise = image.size(-1) == op.groups && weight.size(0) == op.groups;
    return is_depthwise ? depthwise(patches, weight, tuning.target) : dense(patches, weight, op.groups);
  }

  for (Size& size : windows.positions) size = ir::round_up(size, tile);
  const Value padded = padded_image(image, op.padding, windows);
  const Winograd fast = winograd_convolution(padded, weight, tile, positions, tuning.target);
  // From the filters as they lie, so that no second copy of them is kept.
  const Value direct = scaled(dense(windows_of(padded, 1, windows), filters, 1));
  const Value whole = repair(fast.output, direct, fast.is_spoiled);
  return whole.shape() == shape ? whole : slice(slice(stored(whole), 1, 0, shape[1]), 2, 0, shape[2]);
}

Value expand(const ir::FilterGradient& op, const Sizes& shape, const std::vector<Value>& operands,
             const Tuning& /*tuning*/) {
  const Value image = operands[0];
  const Value gradient = operands[1];
  auto [stride, dilation, padding, groups] = op.convolution;
  const Sizes positions(gradient.shape().begin() + 1, gradient.shape().end() - 1);
  ir::Windows windows{{shape.begin() + 2, shape.end()}, stride, dilation, positions};
  Sizes before = trim_taps(windows, padding, image);
  before.insert(before.begin(), 2, 0);

  const Size taps = count_of(windows.kernel);
  const Size pixels = gradient.count() / shape[0];
  const Size parts = parts_of_batch(gradient.size(0), count_of(positions), shape[0] * shape[1] * taps);
  const Size outs = shape[0] / groups;
  // Both are [parts, pixels, groups, channels, ...].
  const Value patches = reshape(windows_of(padded_image(image, padding, windows), 1, windows),
                                {parts, pixels / parts, groups, shape[1], taps});
  const Value by_pixel = reshape(gradient, {parts, pixels / parts, groups, outs, 1});
  const auto as_matrices = [&](Value x) {
    return reshape(transpose(x, 1, 2), {parts * groups, pixels / parts, x.size(3) * x.size(4)});
  };
  const auto product = [&](Value a, Value b) {
    return matmul(transpose(as_matrices(a), 1, 2), as_matrices(b), {false});
  };

  Value sums = by_pixel;
  if (outs == 1 && shape[1] == 1) {
    // The lanes run along the channels.
    const auto channels_last = [&](Value x) { return permute(x, {0, 4, 3, 2, 1}); };
    sums = permute(contract(channels_last(patches), channels_last(by_pixel), 1, 0), {0, 3, 2, 1});
  } else if (pixels.typical() <= outs.typical()) {
    // The patches are fewer than the weights, so they are what is rearranged.
    sums = product(by_pixel, patches);
  } else {
    sums = permute(reshape(product(transpose(patches, 3, 4), by_pixel), {parts, groups, taps, shape[1], outs}),
                   {0, 1, 4, 3, 2});
  }
  Sizes trimmed{shape[0], shape[1]};
  trimmed.insert(trimmed.end(), windows.kernel.begin(), windows.kernel.end());
  Sizes after = shape;
  for (std::size_t d = 0; d < shape.size(); ++d) after[d] -= before[d] + trimmed[d];
  return pad_row_major(reshape(parts == 1 ? sums : reduce(ScalarOp::Add, sums, {0}), trimmed), before, after, 0.0);
}

}  // namespace kiln::passes
