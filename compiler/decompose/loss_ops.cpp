#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

// Losses and distances.
namespace kiln::decompose {
namespace {

/// The values of `reduction`.
constexpr std::int64_t kNone = 0;
constexpr std::int64_t kMean = 1;

using ElementLoss = std::function<Value(Value x, Value target, const OpCall&)>;

Decomposition loss(const ElementLoss& f) {
  return [f](OpCall& c) {
    const Value each = f(floating(c.operand("self", c.result_dtype())), c.operand("target", c.result_dtype()), c);
    if (c.integer("reduction") == kNone) return each;
    return (c.integer("reduction") == kMean ? mean : sum)(each, dims_from(0, each.rank()));
  };
}

/// `slope` is the derivative of an element's loss.
Decomposition loss_gradient(const ElementLoss& slope) {
  return [slope](OpCall& c) {
    const DType dtype = c.result_dtype();
    const Value each = slope(floating(c.operand("self", dtype)), c.operand("target", dtype), c);
    const Value gradient = c.operand("grad_output", dtype);
    return each * (c.integer("reduction") == kMean ? gradient / each.count() : gradient);
  };
}

Value weighted(Value each, const OpCall& call) {
  return scale_and_shift(each, call.optional_tensor("weight"), std::nullopt);
}

Results binary_cross_entropy(OpCall& call) {
  for (const Value x : {floating(call.self()), call.tensor("target")})
    call.require(less_equal(0, x) & less_equal(x, 1));
  return loss([](Value x, Value target, const OpCall& c) {
    return weighted((target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100), c);
  })(call);
}

/// The classes that a negative log-likelihood is to pick. Each array has the scores' rank, with one class.
struct Targets {
  std::int64_t dim;
  Value classes;
  Value counts;
  Value weights;

  Targets(OpCall& call, const Sizes& scores, DType dtype)
      : dim(scores.size() > 1 ? 1 : 0), classes(call.tensor("target")), counts(classes), weights(classes) {
    Sizes shape = scores;
    shape.at(dim) = 1;
    support_only(classes.dtype() == DType::Int64 && agree(classes.count(), count_of(shape)));
    classes = reshape(classes, shape);
    counts = not_equal(classes, call.size("ignore_index"));
    weights = cast(counts, dtype);
    if (!call.has("weight")) return;
    weights = where(counts, reshape(index_select(call.operand("weight", dtype), 0, classes), shape), 0);
  }
};

/// The loss, and the sum of the weights.
std::vector<Value> negative_likelihood(OpCall& call, Value scores) {
  const Targets targets(call, scores.shape(), floating(scores).dtype());
  call.require(~targets.counts | (less_equal(0, targets.classes) & less(targets.classes, scores.size(targets.dim))));
  Dims kept = dims_from(0, scores.rank());
  kept[targets.dim] = -1;
  const Value picked = gather(scores, {targets.dim}, {targets.classes}, targets.classes.shape(), kept);
  const Value each = where(targets.counts, -picked * targets.weights, 0);
  const Dims all = dims_from(0, each.rank());
  if (call.integer("reduction") == kNone && scores.rank() > 1) return {each, constant(call.graph(), 0.0, each.dtype())};
  const Value total = sum(targets.weights, all);
  return {call.integer("reduction") == kMean ? sum(each, all) / total : sum(each, all), total};
}

Results cross_entropy(OpCall& call) {
  support_only(call.real("label_smoothing") == 0 && call.self().rank() > 0);
  return negative_likelihood(call, log_softmax(call.self(), {call.self().rank() > 1 ? 1 : 0})).front();
}

Results likelihood_gradient(OpCall& call) {
  const Sizes& shape = call.result_shape();
  const Targets targets(call, shape, call.result_dtype());
  Value gradient = call.operand("grad_output", call.result_dtype());
  if (call.integer("reduction") == kNone) gradient = reshape(gradient, targets.classes.shape());
  if (call.integer("reduction") == kMean) gradient = gradient / call.tensor("total_weight");
  support_only(shape[targets.dim] <= std::numeric_limits<std::int32_t>::max());
  const Value classes = cast(index_along(call.graph(), shape, targets.dim), DType::Int32);
  const Value wanted = stored(cast(where(targets.counts, targets.classes, -1), DType::Int32));
  return where(equal(classes, wanted), stored(-gradient * targets.weights), 0);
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
  return weighted((1 - target) * x - likelihood, call);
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
      {"binary_cross_entropy", binary_cross_entropy},
      {"cross_entropy_loss", cross_entropy},
      {"nll_loss_nd", [](OpCall& c) { return negative_likelihood(c, c.self()).front(); }},
      {"nll_loss_forward", [](OpCall& c) { return negative_likelihood(c, c.self()); }},
      {"nll_loss2d_forward", [](OpCall& c) { return negative_likelihood(c, c.self()); }},
      {"nll_loss_backward", likelihood_gradient},
      {"nll_loss2d_backward", likelihood_gradient},
      {"mse_loss_backward", loss_gradient([](Value x, Value target, C) { return (x - target) * 2; })},
      {"smooth_l1_loss_backward", loss_gradient([](Value x, Value target, C c) {
         support_only(c.real("beta") > 0);
         return clamp((x - target) / c.real("beta"), -1, 1);
       })},
      {"huber_loss_backward",
       loss_gradient([](Value x, Value target, C c) { return clamp(x - target, -c.real("delta"), c.real("delta")); })},
      {"binary_cross_entropy_backward", loss_gradient([](Value x, Value target, C c) {
         return weighted((x - target) / maximum((1 - x) * x, static_cast<double>(1e-12F)), c);
       })},
      {"cosine_similarity", cosine_similarity},
      {"pairwise_distance", pairwise_distance},
      {"dist", whole_distance},
  };
}

}  // namespace kiln::decompose
