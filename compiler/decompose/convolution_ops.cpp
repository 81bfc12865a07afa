
#include <algorithm>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"
#include "compiler/decompose/winograd.h"

namespace kiln::decompose {
namespace {

/// An image with no more channels than this is read where it lies: a copy would cost more than its strides do.
constexpr std::int64_t kFewChannels = 4;

Value split_dim(Value x, std::int64_t dim, Size outer) {
  Sizes shape = x.shape();
  shape[dim] /= outer;
  shape.insert(shape.begin() + dim, outer);
  return reshape(x, shape);
}

Size padding_before(const OpCall& call, const Windows& windows, std::int64_t d) {
  if (!call.is_text("padding")) return call.sizes("padding", std::ssize(windows.kernel))[d];
  return call.text("padding") == "same" ? windows.dilation[d] * (windows.kernel[d] - 1) / 2 : 0;
}

/// `image` is [batch, spatial..., channels]. Returns it with the zeros around it that the windows reach.
Value padded_image(const OpCall& call, Value image, const Windows& windows) {
  const auto rank = std::ssize(windows.kernel);
  Sizes before(rank + 2, 0);
  Sizes after(rank + 2, 0);
  for (std::int64_t d = 0; d < rank; ++d) {
    before[d + 1] = padding_before(call, windows, d);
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
Value dense(Value patches, Value weight, std::int64_t groups) {
  const std::int64_t channel_dim = weight.rank() - 1;
  const Size depth = weight.count() / weight.size(0);
  const Value grouped =
      move_dim(move_dim(split_dim(patches, channel_dim, groups), channel_dim + 1, -1), channel_dim, 0);
  const Value rows = reshape(grouped, {groups, grouped.count() / groups / depth, depth});
  const Value columns = reshape(move_dim(weight, 1, -1), {groups, weight.size(0) / groups, depth});
  const Value product = transpose(matmul(rows, transpose(columns, 1, 2)), 0, 1);

  Sizes shape(patches.shape().begin(), patches.shape().begin() + channel_dim);
  shape.push_back(weight.size(0));
  return reshape(storable(product), shape);
}

/// Winograd's method, where it applies and pays. It needs weights that are transformed once, not on every call.
/// `weight` is the call's, times `factor`.
std::optional<Value> by_winograd(const OpCall& call, Value image, Value weight, std::optional<Value> factor,
                                 const Windows& windows) {
  const bool applies = call.allows_winograd() && call.is_weight("weight") && weight.dtype() == DType::Float32 &&
                       call.integer("groups") == 1 && windows.kernel == Sizes{3, 3} && windows.stride == Sizes{1, 1} &&
                       windows.dilation == Sizes{1, 1};
  if (!applies) return std::nullopt;
  const Size height = windows.positions[0];
  const Size width = windows.positions[1];
  const ir::Shape output{call.batch_varies() ? 1 : image.size(0).typical(), height.typical(), width.typical(),
                         weight.size(0).typical()};
  const std::int64_t tile = winograd_tile(output, image.size(3).typical(), call.target());
  if (tile == 0) return std::nullopt;
  Windows whole_tiles = windows;
  whole_tiles.positions = {ir::round_up(height, tile), ir::round_up(width, tile)};
  const Value padded = padded_image(call, image, whole_tiles);
  const Winograd fast = winograd_convolution(padded, weight, tile, windows.positions, call.target());
  // From the filters as they lie, so that no second copy of them is kept.
  const Value direct =
      scale_and_shift(dense(windows_of(padded, 1, whole_tiles), call.tensor("weight"), 1), factor, std::nullopt);
  const Value whole = repair(fast.output, direct, fast.is_spoiled);
  if (windows.positions == Sizes{whole.size(1), whole.size(2)}) return whole;
  return slice(slice(stored(whole), 1, 0, height), 2, 0, width);
}

Value directly(const OpCall& call, Value image, Value weight, const Windows& windows) {
  const Value patches = windows_of(padded_image(call, image, windows), 1, windows);
  const std::int64_t groups = call.integer("groups");
  const bool is_depthwise = image.size(-1) == groups && weight.size(0) == groups;
  return is_depthwise ? depthwise(patches, weight, call.target()) : dense(patches, weight, groups);
}

/// The batch norm that is the result's one use, where its statistics can go into the filters.
std::optional<ChannelAffine> absorb_batch_norm(OpCall& call) {
  const std::optional<OpCall> norm = call.only_user("aten::batch_norm", "input");
  if (!norm || norm->flag("training") || !norm->has("running_mean") || !norm->has("running_var")) return std::nullopt;
  const Value weight = call.tensor("weight");
  if (!call.is_weight("weight") || std::ssize(call.result_shape()) != weight.rank()) return std::nullopt;
  for (const std::string_view name : {"weight", "bias", "running_mean", "running_var"}) {
    if (norm->has(name) && (!norm->is_weight(name) || norm->tensor(name).dtype() != weight.dtype()))
      return std::nullopt;
  }
  call.absorb(*norm);
  return running_statistics(*norm);
}

/// Works channels-last, and leaves its result so.
Results convolution(OpCall& call) {
  support_only(!call.flag("transposed"));
  Value weight = floating(call.tensor("weight"));
  std::optional<Value> bias = call.optional_tensor("bias");
  std::optional<Value> factor;
  std::optional<Value> after;
  if (const std::optional<ChannelAffine> norm = absorb_batch_norm(call)) {
    // An infinite factor, as from a variance of 0, must meet the sum: in the filters it would make every output NaN.
    const Value is_finite = less(abs(norm->factor), kInfinity);
    factor = where(is_finite, norm->factor, 1);
    after = stored(ir::stack({where(is_finite, 1, norm->factor), norm->offset}));
    Sizes by_filter(weight.shape().size(), 1);
    by_filter[0] = weight.size(0);
    weight = weight * reshape(*factor, by_filter);
    if (bias) bias = *bias * *factor;
  }
  Value input = call.tensor("input");
  support_only(input.dtype() == weight.dtype());
  if (input.rank() < weight.rank()) input = unsqueeze(input, 0);

  const std::int64_t rank = weight.rank() - 2;
  const Windows windows{{weight.shape().begin() + 2, weight.shape().end()},
                        call.sizes("stride", rank),
                        call.sizes("dilation", rank),
                        {call.result_shape().end() - rank, call.result_shape().end()}};
  const Value image = move_dim(input, 1, -1);
  const std::optional<Value> transformed = by_winograd(call, image, weight, factor, windows);
  const Value output =
      scale_and_shift(transformed ? *transformed : directly(call, image, weight, windows), std::nullopt, bias);
  return move_dim(after ? mul_add(output, select(*after, 0, 0), select(*after, 0, 1)) : output, -1, 1);
}

}  // namespace

OpTable convolution_ops() {
  return {{"conv1d", convolution},
          {"conv2d", convolution},
          {"conv3d", convolution},
          {"convolution", convolution},
          {"_convolution", convolution}};
}

}  // namespace kiln::decompose
