#include <cmath>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// The `dim` argument, where None or an empty list means every dimension.
Dims reduced_dims(const OpCall& call) {
  const std::int64_t rank = call.self().rank();
  const Dims given = call.has("dim") && rank > 0 ? call.integers("dim") : Dims{};
  return given.empty() ? dims_from(0, rank) : given;
}

/// Computes in the result's dtype, as `dtype=` asks and as sums of integers do.
Decomposition reduction(const std::function<Value(Value, const Dims&)>& f) {
  return [f](OpCall& c) { return f(c.operand("self", c.result_dtype()), reduced_dims(c)); };
}

Decomposition reduction(ScalarOp op) {
  return reduction([op](Value x, const Dims& dims) { return reduce(op, x, dims); });
}

Decomposition cumulative(ScalarOp op) {
  return [op](OpCall& c) {
    const Value x = c.operand("self", c.result_dtype());
    return x.rank() == 0 ? x : prefix(op, x, c.integer("dim"));
  };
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
  const DType narrow =
      generally_at_most(x.size(dim), std::numeric_limits<std::int32_t>::max()) ? DType::Int32 : DType::Int64;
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
    const Dims dims = reduced_dims(c);
    const Value centre = c.self().dtype() == DType::Float64 ? centre_of(x, dims) : mean(x, dims);
    const double correction = c.has("unbiased") ? c.real("unbiased") : c.has("correction") ? c.real("correction") : 1;
    const Size samples = x.count() / centre.count();
    // Eager warns otherwise.
    support_only(std::abs(correction) < 0x1p62 && samples > static_cast<std::int64_t>(std::floor(correction)));
    const Value freedom = value_of(x.graph(), samples, DType::Float64) - correction;

    const Value variance = sum((x - centre) * (x - centre), dims) / freedom;
    const Value result = take_root ? sqrt(variance) : variance;
    return with_mean ? Results{result, centre} : Results(result);
  };
}

Decomposition norm_of_order(std::string_view order_name) {
  return [order_name](OpCall& c) {
    const Value x = floating(c.operand("self", c.result_dtype()));
    return vector_norm(x, reduced_dims(c), c.has(order_name) ? c.real(order_name) : 2);
  };
}

/// With an order and two dimensions, it is a norm of matrices.
Results norm_of_vectors(OpCall& call) {
  support_only(!call.has("ord") || reduced_dims(call).size() == 1);
  return norm_of_order("ord")(call);
}

Value without_nan(Value x) { return where(is_nan(x), 0, x); }

/// A NaN goes before the cast, which could make a number of it.
Results nan_sum(OpCall& call) { return sum(cast(without_nan(call.self()), call.result_dtype()), reduced_dims(call)); }

Value nan_mean(Value x, const Dims& dims) {
  return sum(without_nan(floating(x)), dims) / sum(cast(equal(x, x), x.dtype()), dims);
}

Value log_sum_exp(Value x, const Dims& dims) {
  const Value peak = finite_peak(floating(x), dims);
  return log(sum(exp(x - peak), dims)) + peak;
}

/// A row that is all -infinity gives zeros.
Value safe_softmax(Value x, const Dims& dims) {
  const Value weights = exp(floating(x) - finite_peak(x, dims));
  const Value total = sum(weights, dims);
  return weights * where(equal(total, 0), 0, where(is_inf(total), total - total, 1 / total));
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
  support_only(agree(a.shape(), b.shape()) && a.dtype() == b.dtype());
  call.expect(equal(reduce(ScalarOp::And, equal(a, b), dims_from(0, a.rank())), call.recorded_integer()));
  return {};
}

}  // namespace

OpTable reduction_ops() {
  OpTable table{
      {"sum", reduction(sum)},
      {"nansum", nan_sum},
      {"nanmean", reduction(nan_mean)},
      {"mean", reduction(mean)},
      {"prod", reduction(ScalarOp::Mul)},
      {"cumsum", cumulative(ScalarOp::Add)},
      {"cumprod", cumulative(ScalarOp::Mul)},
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
      {"norm", norm_of_order("p")},
      {"linalg_vector_norm", norm_of_order("ord")},
      {"linalg_norm", norm_of_vectors},
      {"logsumexp", reduction(log_sum_exp)},
      {"softmax", reduction(softmax)},
      {"_safe_softmax", reduction(safe_softmax)},
      {"log_softmax", reduction(log_softmax)},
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
