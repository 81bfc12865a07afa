#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

// Losses and distances.
namespace kiln::decompose {
namespace {

using ElementLoss = std::function<Value(Value x, Value target, const OpCall&)>;

Decomposition loss(const ElementLoss& f) {
  return [f](OpCall& c) {
    const Value each = f(floating(c.operand("self", c.result_dtype())), c.operand("target", c.result_dtype()), c);
    constexpr std::int64_t kNone = 0;
    constexpr std::int64_t kMean = 1;
    if (c.integer("reduction") == kNone) return each;
    return (c.integer("reduction") == kMean ? mean : sum)(each, dims_from(0, each.rank()));
  };
}

Value smooth_l1(Value x, Value target, const OpCall& call) {
  const double beta = call.real("beta");
  const Value distance = abs(x - target);
  return where(less(distance, beta), distance * distance * 0.5 / beta, distance - beta / 2);
}

Value huber(Value x, Value target, const OpCall& call) {
  const double delta = call.real("delta");
  const Value distance = abs(x - target);
  return where(less(distance, delta), distance * distance * 0.5, (distance - delta / 2) * delta);
}

Value cross_entropy_of_logits(Value x, Value target, const OpCall& call) {
  Value likelihood = log_sigmoid(x);
  if (call.has("pos_weight")) likelihood = likelihood * ((call.operand("pos_weight", x.dtype()) - 1) * target + 1);
  return scale_and_shift((1 - target) * x - likelihood, call.optional_tensor("weight"), std::nullopt);
}

Results cosine_similarity(OpCall& call) {
  const Value a = floating(call.operand("x1", call.result_dtype()));
  const Value b = call.operand("x2", a.dtype());
  const Sizes shape = ir::broadcast_shapes(a.shape(), b.shape());
  support_only(!shape.empty());
  const Dims dims{call.integer("dim")};
  const auto unit = [&](Value x) { return x / maximum(sqrt(sum(x * x, dims)), call.real("eps")); };
  return sum(unit(broadcast_to(a, shape)) * unit(broadcast_to(b, shape)), dims);
}

Results pairwise_distance(OpCall& call) {
  const DType dtype = call.promoted({"x1", "x2"});
  const Value difference = floating(call.operand("x1", dtype)) - call.operand("x2", dtype);
  support_only(difference.rank() > 0);
  return vector_norm(difference + call.real("eps"), {-1}, call.real("p"));
}

Results whole_distance(OpCall& call) {
  const Value difference =
      floating(call.operand("self", call.result_dtype())) - call.operand("other", call.result_dtype());
  return vector_norm(difference, dims_from(0, difference.rank()), call.real("p"));
}

}  // namespace

OpTable loss_ops() {
  using C = const OpCall&;
  return {
      {"mse_loss", loss([](Value x, Value target, C) { return (x - target) * (x - target); })},
      {"l1_loss", loss([](Value x, Value target, C) { return abs(x - target); })},
      {"smooth_l1_loss", loss(smooth_l1)},
      {"huber_loss", loss(huber)},
      {"soft_margin_loss", loss([](Value x, Value target, C) { return log1p(exp(-x * target)); })},
      {"binary_cross_entropy_with_logits", loss(cross_entropy_of_logits)},
      {"cosine_similarity", cosine_similarity},
      {"pairwise_distance", pairwise_distance},
      {"dist", whole_distance},
  };
}

}  // namespace kiln::decompose
