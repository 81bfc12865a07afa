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

/// Winograd's method needs weights that are transformed once, not on every call.
bool allows_winograd(const ir::Convolution& op, Value weight, const ir::Windows& windows) {
  const ir::Graph& graph = weight.graph();
  ir::NodeId base = graph.under_views(weight.id());
  while (graph[base].is_cast()) base = graph.under_views(graph[base].operands[0]);
  const auto* source = graph[base].as<ir::Source>();
  return source != nullptr && source->foldable && weight.dtype() == DType::Float32 && op.groups == 1 &&
         windows.kernel == Sizes{3, 3} && op.stride == Sizes{1, 1} && op.dilation == Sizes{1, 1};
}

bool is_encoded(Value filters, std::int64_t groups, ir::Encoding encoding, const ir::Target& target) {
  if (!may_round(encoding, target)) return false;
  const std::int64_t count = filters.size(0).fixed();
  return format_for(encoding, count / groups, filters.count().fixed() / count, filters.size(1).fixed()).has_value();
}

}  // namespace

Value expand(const ir::Convolution& op, const Sizes& shape, const std::vector<Value>& operands, ir::Encoding of_filters,
             const Tuning& tuning) {
  const Value image = operands[0];
  const Value filters = operands[1];
  Sizes by_filter(filters.rank(), 1);
  by_filter[0] = shape.back();
  const Value weight = operands.size() > 2 ? filters * reshape(operands[2], by_filter) : filters;
  const Sizes positions(shape.begin() + 1, shape.end() - 1);
  ir::Windows windows{{weight.shape().begin() + 2, weight.shape().end()}, op.stride, op.dilation, positions};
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

}  // namespace kiln::passes
