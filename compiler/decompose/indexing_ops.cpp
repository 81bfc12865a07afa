#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// Indices that eager would reject stop the plan. With `wraps`, a negative one counts from the end.
Value checked(OpCall& call, Value indices, Size extent, bool wraps = false) {
  support_only(indices.dtype() == DType::Int64 || indices.dtype() == DType::Int32);
  indices = cast(indices, DType::Int64);
  if (wraps) indices = where(less(indices, 0), indices + extent, indices);
  call.require(less_equal(0, indices) & less(indices, extent));
  return indices;
}

Results embedding(OpCall& call) {
  const Value table = call.tensor("weight");
  return reshape(index_select(table, 0, checked(call, call.tensor("indices"), table.size(0))), call.result_shape());
}

Results select_along(OpCall& call) {
  const Value x = call.self();
  support_only(x.rank() > 0);
  const std::int64_t dim = call.integer("dim");
  return index_select(x, dim, checked(call, call.tensor("index"), x.size(dim)));
}

Results gather_along(OpCall& call) {
  const Value x = call.self();
  support_only(x.rank() > 0 && call.tensor("index").rank() == x.rank());
  const std::int64_t dim = x.dim(call.integer("dim"));
  Dims kept = dims_from(0, x.rank());
  kept[dim] = -1;
  return gather(x, {dim}, {checked(call, call.tensor("index"), x.size(dim))}, call.result_shape(), kept);
}

Results take(OpCall& call) {
  const Value flat = reshape(call.self(), {call.self().count()});
  return reshape(index_select(flat, 0, checked(call, call.tensor("index"), flat.count(), true)), call.result_shape());
}

/// NumPy's rule: the indices' dimensions replace those indexed if these are neighbours, and otherwise come first.
Results advanced_index(OpCall& call) {
  const Value x = call.self();
  const std::vector<std::optional<Value>> given = call.optional_tensors("indices");
  Dims dims;
  Dims kept;
  std::vector<Value> indices;
  for (std::int64_t d = 0; d < x.rank(); ++d) {
    const std::optional<Value> index = d < std::ssize(given) ? given[d] : std::nullopt;
    (index ? dims : kept).push_back(d);
    if (index) indices.push_back(checked(call, *index, x.size(d), true));
  }
  support_only(!dims.empty());
  const std::int64_t place = dims.back() - dims.front() + 1 == std::ssize(dims) ? dims.front() : 0;
  for (Value& index : indices) {
    Sizes shape = index.shape();
    shape.insert(shape.end(), kept.size() - place, 1);
    index = reshape(index, shape);
  }
  kept.insert(kept.begin() + place, call.result_shape().size() - kept.size(), -1);
  return gather(x, dims, indices, call.result_shape(), kept);
}

Results take_along(OpCall& call) {
  const Value indices = call.tensor("indices");
  const Value x = call.has("dim") ? call.self() : reshape(call.self(), {call.self().count()});
  support_only(x.rank() > 0);
  const std::int64_t dim = call.has("dim") ? x.dim(call.integer("dim")) : 0;
  Dims kept = dims_from(0, x.rank());
  for (std::int64_t& d : kept) {
    if (d == dim || x.size(d) == 1) d = -1;
  }
  const Value along = call.has("dim") ? indices : reshape(indices, {indices.count()});
  return gather(x, {dim}, {checked(call, along, x.size(dim), call.has("dim"))}, call.result_shape(), kept);
}

/// Covers `x[mask] = number`.
Results put_under_mask(OpCall& call) {
  const Value x = call.self();
  const Value value = call.tensor("values");
  const std::vector<std::optional<Value>> given = call.optional_tensors("indices");
  const std::optional<Value> mask = given.size() == 1 ? given.front() : std::nullopt;
  if (!mask || mask->dtype() != DType::Bool) throw Unsupported();
  support_only(!call.flag("accumulate") && value.rank() == 0 && value.dtype() == x.dtype());
  Sizes leading = mask->shape();
  leading.resize(x.shape().size(), 1);
  return where(reshape(*mask, leading), value, x);
}

Results one_hot(OpCall& call) {
  // Without a number of classes, the result's size depends on the values.
  const Size classes = call.size("num_classes");
  support_only(classes > 0);
  return equal(unsqueeze(checked(call, call.self(), classes), -1), iota(call.graph(), {classes}));
}

Decomposition triangle(bool upper) {
  return [upper](OpCall& c) {
    const Value x = c.self();
    const Value offset =
        index_along(c.graph(), x.shape(), x.rank() - 1) - index_along(c.graph(), x.shape(), x.rank() - 2);
    return where(upper ? less_equal(c.size("diagonal"), offset) : less_equal(offset, c.size("diagonal")), x, 0);
  };
}

}  // namespace

OpTable indexing_ops() {
  return {
      {"embedding", embedding},  {"index_select", select_along}, {"gather", gather_along},      {"take", take},
      {"index", advanced_index}, {"take_along_dim", take_along}, {"index_put", put_under_mask}, {"one_hot", one_hot},
      {"triu", triangle(true)},  {"tril", triangle(false)},
  };
}

}  // namespace kiln::decompose
