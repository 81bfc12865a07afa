#include <cfloat>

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

/// Works channels-last, and leaves its result so.
Results convolution(OpCall& call) {
  support_only(!call.flag("transposed"));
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
  ir::Convolution op{call.sizes("stride", rank), call.sizes("dilation", rank),
                     call.is_text("padding") ? Sizes(rank) : call.sizes("padding", rank), call.integer("groups")};
  if (call.is_text("padding") && call.text("padding") == "same") {
    for (std::int64_t d = 0; d < rank; ++d) op.padding[d] = op.dilation[d] * (weight.size(d + 2) - 1) / 2;
  }
  Sizes shape{input.size(0), weight.size(0)};
  shape.insert(shape.begin() + 1, call.result_shape().end() - rank, call.result_shape().end());
  return move_dim(scale_and_shift(make(std::move(op), shape, operands), std::nullopt, bias), -1, 1);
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
