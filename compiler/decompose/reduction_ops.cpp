#include <algorithm>
#include <cmath>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// The `dim` argument, where None or an empty list means every dimension.
Shape reduced_dims(const OpCall& call) {
  const std::int64_t rank = call.self().rank();
  const Shape given = call.has("dim") && rank > 0 ? call.integers("dim") : Shape{};
  return given.empty() ? dims_from(0, rank) : given;
}

/// Computes in the result's dtype, as `dtype=` asks and as sums of integers do.
Decomposition reduction(const std::function<Value(Value, const Shape&)>& f) {
  return [f](OpCall& c) { return f(c.operand("self", c.result_dtype()), reduced_dims(c)); };
}

Decomposition reduction(ScalarOp op) {
  return reduction([op](Value x, const Shape& dims) { return reduce(op, x, dims); });
}

Decomposition truth_reduction(ScalarOp op) {
  return [op](OpCall& c) {
    support_only(!c.has("dim") || !c.integers("dim").empty());
    return reduce(op, c.operand("self", DType::Bool), reduced_dims(c));
  };
}

/// The first place along `dim` where `x` is `extreme`, which is NaN if any element is.
Value place_of(Value extreme, Value x, std::int64_t dim) {
  const Value places = index_along(x.graph(), x.shape(), x.dim(dim));
  const DType narrow = x.size(dim) <= std::numeric_limits<std::int32_t>::max() ? DType::Int32 : DType::Int64;
  return reduce(ScalarOp::Min, where(equal(x, extreme) | is_nan(x), cast(places, narrow), x.size(dim)), {dim});
}

Decomposition arg_extreme(ScalarOp op) {
  return [op](OpCall& c) {
    const bool whole = !c.has("dim") || c.self().rank() == 0;
    const Value x = whole ? reshape(c.self(), {c.self().count()}) : c.self();
    const std::int64_t dim = whole ? 0 : c.integer("dim");
    return place_of(reduce(op, x, {dim}), x, dim);
  };
}

/// `max` and `min` are three ops each: of two tensors, of one, and along a dimension with the indices.
Decomposition extreme(ScalarOp op) {
  return [op](OpCall& c) -> Results {
    if (c.has("other"))
      return pointwise(op, {c.operand("self", c.result_dtype()), c.operand("other", c.result_dtype())});
    const Value values = reduce(op, c.self(), reduced_dims(c));
    if (!c.has("dim")) return values;
    support_only(c.self().rank() > 0);
    return {values, place_of(values, c.self(), c.integer("dim"))};
  };
}

Decomposition spread(bool take_root, bool with_mean) {
  return [=](OpCall& c) -> Results {
    // In float64, as eager does: the spread can be far below the rounding error of the mean.
    const Value x = cast(floating(c.self()), DType::Float64);
    const Shape dims = reduced_dims(c);
    const Value centre = mean(x, dims);
    const double correction = c.has("unbiased") ? c.real("unbiased") : c.has("correction") ? c.real("correction") : 1;
    const std::int64_t samples = x.count() / centre.count();
    const double freedom = static_cast<double>(samples) - correction;
    support_only(freedom > 0);  // Eager warns.
    const Value variance = sum((x - centre) * (x - centre), dims) / freedom;
    const Value result = take_root ? sqrt(variance) : variance;
    return with_mean ? Results{result, centre} : Results(result);
  };
}

Decomposition vector_norm(std::string_view order_name) {
  return [order_name](OpCall& c) {
    const Value x = floating(c.operand("self", c.result_dtype()));
    const Shape dims = reduced_dims(c);
    const double order = c.has(order_name) ? c.real(order_name) : 2;
    if (order == 0) return sum(cast(not_equal(x, 0), x.dtype()), dims);
    if (std::ranges::all_of(dims, [&](std::int64_t d) { return x.size(d) == 1; })) return abs(x);
    if (order == 1) return sum(abs(x), dims);
    if (order == 2) return sqrt(sum(x * x, dims));
    if (std::isinf(order)) return reduce(order > 0 ? ScalarOp::Max : ScalarOp::Min, abs(x), dims);
    return pointwise(ScalarOp::Pow, {sum(pointwise(ScalarOp::Pow, {abs(x), order}), dims), 1 / order});
  };
}

Value log_sum_exp(Value x, const Shape& dims) {
  const Value peak = finite_peak(floating(x), dims);
  return log(sum(exp(x - peak), dims)) + peak;
}

// The peak passes over a NaN, which reaches the whole row through the sum all the same.
Value softmax(Value x, const Shape& dims) {
  const Value weights = exp(floating(x) - reduce(ScalarOp::Larger, x, dims));
  return weights * (1 / sum(weights, dims));
}

Value log_softmax(Value x, const Shape& dims) {
  const Value shifted = floating(x) - reduce(ScalarOp::Larger, x, dims);
  return shifted - log(sum(exp(shifted), dims));
}

Results cosine_similarity(OpCall& call) {
  const Value a = floating(call.operand("x1", call.result_dtype()));
  const Value b = call.operand("x2", a.dtype());
  const Shape shape = ir::broadcast_shapes(a.shape(), b.shape());
  support_only(!shape.empty());
  const Shape dims{call.integer("dim")};
  const auto unit = [&](Value x) { return x / maximum(sqrt(sum(x * x, dims)), call.real("eps")); };
  return sum(unit(broadcast_to(a, shape)) * unit(broadcast_to(b, shape)), dims);
}

/// A loss of the difference between `self` and `target`.
Decomposition loss(const std::function<Value(Value)>& f) {
  return [f](OpCall& c) {
    const Value each = f(floating(c.operand("self", c.result_dtype())) - c.operand("target", c.result_dtype()));
    constexpr std::int64_t kNone = 0;
    constexpr std::int64_t kMean = 1;
    if (c.integer("reduction") == kNone) return each;
    return (c.integer("reduction") == kMean ? mean : sum)(each, dims_from(0, each.rank()));
  };
}

// These three give the program a number, so the trace holds only where they give the same again.

Results expect_same_truth(OpCall& call) {
  call.expect(equal(call.operand("self", DType::Bool), call.recorded_integer()));
  return {};
}

Results expect_same_item(OpCall& call) {
  call.expect(equal(call.self(), call.recorded_integer()));
  return {};
}

Results expect_same_equality(OpCall& call) {
  const Value a = call.self();
  const Value b = call.tensor("other");
  support_only(a.shape() == b.shape() && a.dtype() == b.dtype());
  call.expect(equal(reduce(ScalarOp::And, equal(a, b), dims_from(0, a.rank())), call.recorded_integer()));
  return {};
}

}  // namespace

OpTable reduction_ops() {
  OpTable table{
      {"sum", reduction(sum)},
      {"nansum", reduction([](Value x, const Shape& dims) { return sum(where(is_nan(x), 0, x), dims); })},
      {"mean", reduction(mean)},
      {"prod", reduction(ScalarOp::Mul)},
      {"amax", reduction(ScalarOp::Max)},
      {"amin", reduction(ScalarOp::Min)},
      {"aminmax",
       [](OpCall& c) {
         return Results{reduce(ScalarOp::Min, c.self(), reduced_dims(c)),
                        reduce(ScalarOp::Max, c.self(), reduced_dims(c))};
       }},
      {"max", extreme(ScalarOp::Max)},
      {"min", extreme(ScalarOp::Min)},
      {"argmax", arg_extreme(ScalarOp::Max)},
      {"argmin", arg_extreme(ScalarOp::Min)},
      {"any", truth_reduction(ScalarOp::Or)},
      {"all", truth_reduction(ScalarOp::And)},
      {"count_nonzero", [](OpCall& c) { return sum(cast(not_equal(c.self(), 0), DType::Int64), reduced_dims(c)); }},
      {"var", spread(false, false)},
      {"std", spread(true, false)},
      {"var_mean", spread(false, true)},
      {"std_mean", spread(true, true)},
      {"norm", vector_norm("p")},
      {"linalg_vector_norm", vector_norm("ord")},
      {"logsumexp", reduction(log_sum_exp)},
      {"softmax", reduction(softmax)},
      {"log_softmax", reduction(log_softmax)},
      {"cosine_similarity", cosine_similarity},
      {"mse_loss", loss([](Value difference) { return difference * difference; })},
      {"l1_loss", loss([](Value difference) { return abs(difference); })},
      {"is_nonzero", expect_same_truth},
      {"item", expect_same_item},
      {"equal", expect_same_equality},
      // Only an ATen step's sizes can depend on values, and those are checked anyway.
      {"size", [](OpCall&) { return Results{}; }},
  };
  add_aliases(table, {{"_softmax", "softmax"}, {"_log_softmax", "log_softmax"}, {"_local_scalar_dense", "item"}});
  return table;
}

}  // namespace kiln::decompose
