#include "compiler/decompose/formulas.h"
#include "compiler/decompose/indices.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

Results embedding(OpCall& call) {
  const Value table = call.tensor("weight");
  return reshape(index_select(table, 0, checked(call, call.tensor("indices"), table.size(0))), call.result_shape());
}

/// Where each bag's indices begin and end. Eager's paths disagree on offsets that do not cover the indices in order.
std::pair<Value, Value> bag_bounds(OpCall& call, Size items) {
  const Value offsets = cast(call.tensor("offsets"), DType::Int64);
  const Size bags = call.result_shape()[0];
  const Value bag = iota(call.graph(), {bags});
  const Value is_last = equal(bag, bags - 1);
  const Value begins = slice(offsets, 0, 0, bags);
  const Value ends = call.flag("include_last_offset") ? slice(offsets, 0, 1, bags)
                                                      : where(is_last, items, index_select(offsets, 0, bag + 1));
  call.require(less_equal(begins, ends) & (not_equal(bag, 0) | equal(begins, 0)) & (~is_last | equal(ends, items)));
  return {begins, ends};
}

/// Gives only the first of the op's results. The others are for its backward pass.
Results embedding_bag(OpCall& call) {
  enum Mode : std::uint8_t { Sum, Mean, Max };
  const Value table = floating(call.tensor("weight"));
  support_only(call.tensor("indices").rank() == 1 && table.rank() == 2);
  const Value indices = checked(call, call.tensor("indices"), table.size(0));
  const Size items = indices.count();
  const auto [begins, ends] = bag_bounds(call, items);

  std::optional<Value> is_padding;
  if (call.has("padding_idx")) {
    const Size padding = call.size("padding_idx");
    is_padding = unsqueeze(equal(indices, padding < 0 ? padding + table.size(0) : padding), 1);
  }
  const auto over_bags = [&](ScalarOp op, Value x, ir::Operand for_padding) {
    return reduce_ragged(op, is_padding ? where(*is_padding, for_padding, x) : x, begins, ends);
  };

  Value rows = index_select(table, 0, indices);
  if (const std::optional<Value> weights = call.optional_tensor("per_sample_weights")) {
    support_only(weights->dtype() == table.dtype() && agree(weights->count(), items));
    rows = rows * reshape(*weights, {items, 1});
  }
  const std::int64_t mode = call.integer("mode");
  if (mode == Sum) return over_bags(ScalarOp::Add, rows, 0);
  if (mode == Mean) {
    const Value counts = is_padding ? over_bags(ScalarOp::Add, constant(call.graph(), 1.0, DType::Int64, {items, 1}), 0)
                                    : unsqueeze(ends - begins, 1);
    return over_bags(ScalarOp::Add, rows, 0) / cast(maximum(counts, 1), table.dtype());
  }
  support_only(mode == Max);
  // Eager starts from a bag's first row and takes what is larger, so only there does a NaN count.
  const Value first =
      is_padding ? over_bags(ScalarOp::Min, iota(call.graph(), {items, 1}), items) : unsqueeze(begins, 1);
  const Value first_row = index_select(table, 0, index_select(indices, 0, first));
  const Value peak = where(is_nan(first_row), first_row, over_bags(ScalarOp::Larger, rows, -kInfinity));
  return where(less(first, unsqueeze(ends, 1)), peak, 0);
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

Results advanced_index(OpCall& call) {
  const Value x = call.self();
  const Places places = advanced_places(call, x);
  return gather(x, places.dims, places.indices, places.shape, places.kept);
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
      {"embedding", embedding},  {"index_select", select_along}, {"gather", gather_along},         {"take", take},
      {"index", advanced_index}, {"take_along_dim", take_along}, {"embedding_bag", embedding_bag}, {"one_hot", one_hot},
      {"triu", triangle(true)},  {"tril", triangle(false)},
  };
}

}  // namespace kiln::decompose
