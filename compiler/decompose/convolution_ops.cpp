#include <cfloat>
#include <numeric>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// The batch norm that is the result's one use, where its statistics can go into the filters.
std::optional<ChannelAffine> absorb_batch_norm(OpCall& call) {
  const std::optional<OpCall> norm = call.only_user("aten::batch_norm", "input");
  if (!norm || norm->flag("training") || !norm->has("running_mean") || !norm->has("running_var")) return std::nullopt;
  // A variance of 0 would then give an infinite factor, which in the filters would make every output NaN.
  if (!(norm->real("eps") >= FLT_MIN)) return std::nullopt;
  const Value weight = call.tensor("weight");
  if (!call.is_weight("weight") || std::ssize(call.result_shape()) != weight.rank()) return std::nullopt;
  for (const std::string_view name : {"weight", "bias", "running_mean", "running_var"}) {
    if (norm->has(name) && (!norm->is_weight(name) || norm->tensor(name).dtype() != weight.dtype()))
      return std::nullopt;
  }
  call.absorb(*norm);
  return running_statistics(*norm);
}

ir::Convolution geometry_of(const OpCall& call, std::int64_t rank) {
  return {call.sizes("stride", rank), call.sizes("dilation", rank),
          call.is_text("padding") ? Sizes(rank) : call.sizes("padding", rank), call.integer("groups")};
}

/// [batch, spatial..., channels], for an image that has `like`'s spatial sizes.
Sizes image_shape(Size batch, const Sizes& like, std::int64_t rank, Size channels) {
  Sizes shape{batch, channels};
  shape.insert(shape.begin() + 1, like.end() - rank, like.end());
  return shape;
}

/// The part of a transposed convolution's result at the positions that leave `rests` when divided by the stride. That
/// is a plain convolution with some of the taps. `filters` are [out, in, window...].
Value phase_of(Value image, Value filters, const ir::Convolution& op, const Dims& rests, const Sizes& shape) {
  const auto rank = std::ssize(rests);
  ir::Convolution plain{Sizes(rank, 1), {}, {}, op.groups};
  const Value zeros = constant(image.graph(), 0.0, image.dtype(), shape);
  for (std::int64_t d = 0; d < rank; ++d) {
    const std::int64_t stride = op.stride[d].fixed();
    const std::int64_t dilation = op.dilation[d].fixed();
    const auto offset_of = [&](std::int64_t tap) { return rests[d] + op.padding[d].fixed() - tap * dilation; };
    std::int64_t last = filters.size(d + 2).fixed() - 1;
    while (last >= 0 && offset_of(last) % stride != 0) --last;
    const std::int64_t first_read = offset_of(last) / stride;
    if (last < 0 || (first_read > 0 && image.size(d + 1) <= first_read)) return zeros;
    const std::int64_t step = stride / std::gcd(stride, dilation);
    filters = slice(filters, d + 2, last, last / step + 1, -step);
    if (first_read > 0) image = slice(image, d + 1, first_read, image.size(d + 1) - first_read);
    plain.dilation.emplace_back(dilation * step / stride);
    plain.padding.emplace_back(std::max<std::int64_t>(-first_read, 0));
  }
  return make(std::move(plain), shape, {image, filters});
}

/// The gradient of `op`'s image, which has `shape`, from that of its result.
Value transposed_convolution(Value image, Value weight, const ir::Convolution& op, const Sizes& shape) {
  constexpr std::int64_t kMostPhases = 32;
  const std::int64_t phases = count_of(op.stride).fixed();
  support_only(phases <= kMostPhases && image.dtype() == floating(weight).dtype());
  Sizes turned = weight.shape();
  turned[0] = shape.back();
  turned[1] = weight.size(0) / op.groups;
  const Value filters = reshape(transpose(split_dim(weight, 0, op.groups), 1, 2), turned);

  ir::Assemble whole;
  std::vector<Value> parts;
  for (std::int64_t phase = 0; phase < phases; ++phase) {
    ir::Placement layout = ir::Placement::row_major(shape);
    Dims rests;
    for (std::int64_t d = 0, left = phase; d < std::ssize(op.stride); left /= op.stride[d++].fixed()) {
      const std::int64_t rest = rests.emplace_back(left % op.stride[d].fixed());
      layout.sizes[d + 1] = ceil_div(shape[d + 1] - rest, op.stride[d]);
      layout.offset += rest * layout.strides[d + 1];
      layout.strides[d + 1] *= op.stride[d];
    }
    if (count_of(layout.sizes) < 1) continue;
    parts.push_back(phase_of(image, filters, op, rests, layout.sizes));
    whole.pieces.push_back(std::move(layout));
  }
  return phases == 1 ? parts.front() : make(std::move(whole), shape, parts);
}

Results transposed(OpCall& call) {
  const Value weight = call.tensor("weight");
  const Value input = call.tensor("input");
  const Value image = move_dim(input.rank() < weight.rank() ? unsqueeze(input, 0) : input, 1, -1);
  const std::int64_t rank = weight.rank() - 2;
  const ir::Convolution op = geometry_of(call, rank);
  const Sizes shape = image_shape(image.size(0), call.result_shape(), rank, weight.size(1) * op.groups);
  const Value result = transposed_convolution(image, weight, op, shape);
  return move_dim(scale_and_shift(result, std::nullopt, call.optional_tensor("bias")), -1, 1);
}

/// A transposed convolution is the plain one's gradient, so its own gradients are those with the two sides swapped.
Results gradients(OpCall& call) {
  const Value weight = floating(call.tensor("weight"));
  const Value image = move_dim(call.tensor("input"), 1, -1);
  const Value gradient = move_dim(call.tensor("grad_output"), 1, -1);
  support_only(image.dtype() == weight.dtype() && gradient.dtype() == weight.dtype() && image.rank() == weight.rank());
  const ir::Convolution op = geometry_of(call, weight.rank() - 2);
  const bool is_transposed = call.flag("transposed");
  const auto of_input = [&] {
    return move_dim(is_transposed ? make(op, image.shape(), {gradient, weight})
                                  : transposed_convolution(gradient, weight, op, image.shape()),
                    -1, 1);
  };
  const auto of_weight = [&] {
    return make(ir::FilterGradient{op}, weight.shape(),
                is_transposed ? std::vector{gradient, image} : std::vector{image, gradient});
  };
  return call.as_given({of_input, of_weight, [&] { return sum(gradient, dims_from(0, gradient.rank() - 1)); }});
}

/// Works channels-last, and leaves its result so.
Results convolution(OpCall& call) {
  if (call.flag("transposed")) return transposed(call);
  const Value weight = floating(call.tensor("weight"));
  Value input = call.tensor("input");
  support_only(input.dtype() == weight.dtype());
  if (input.rank() < weight.rank()) input = unsqueeze(input, 0);
  std::vector<Value> operands{move_dim(input, 1, -1), weight};
  std::optional<Value> bias = call.optional_tensor("bias");
  if (const std::optional<ChannelAffine> norm = absorb_batch_norm(call)) {
    operands.push_back(norm->factor);
    bias = bias ? mul_add(*bias, norm->factor, norm->offset) : norm->offset;
  }

  const std::int64_t rank = weight.rank() - 2;
  ir::Convolution op = geometry_of(call, rank);
  if (call.is_text("padding") && call.text("padding") == "same") {
    for (std::int64_t d = 0; d < rank; ++d) op.padding[d] = op.dilation[d] * (weight.size(d + 2) - 1) / 2;
  }
  const Sizes shape = image_shape(input.size(0), call.result_shape(), rank, weight.size(0));
  return move_dim(scale_and_shift(make(std::move(op), shape, operands), std::nullopt, bias), -1, 1);
}

}  // namespace

OpTable convolution_ops() {
  return {{"conv1d", convolution},          {"conv2d", convolution},          {"conv3d", convolution},
          {"convolution", convolution},     {"_convolution", convolution},    {"conv_transpose1d", transposed},
          {"conv_transpose2d", transposed}, {"conv_transpose3d", transposed}, {"convolution_backward", gradients}};
}

}  // namespace kiln::decompose
