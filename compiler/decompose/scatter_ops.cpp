#include <limits>
#include <utility>

#include "compiler/decompose/indices.h"
#include "compiler/decompose/op_table.h"
#include "compiler/ir/text.h"

namespace kiln::decompose {
namespace {

/// How a value meets what is at its place. Nothing where it replaces that.
using Combine = std::optional<ScalarOp>;

/// A tensor that is being written, as a part of a larger array or as all of one.
struct Destination {
  Value whole;
  ir::Placement layout;

  static Destination copy_of(Value x) { return {x, ir::Placement::row_major(x.shape())}; }

  [[nodiscard]] Value tensor() const { return view(whole, layout); }

  [[nodiscard]] Destination with(const Places& places, Value values, Combine combine) const {
    ir::Scatter op{{places.shape, {}, layout.offset}, {}, combine};
    for (const std::int64_t d : places.kept) op.layout.strides.push_back(d < 0 ? 0 : layout.strides[d]);
    for (const std::int64_t d : places.dims) op.axes.push_back({layout.strides[d], layout.sizes[d]});
    return {scatter(whole, whole.shape(), std::move(op), values, places.indices), layout};
  }
};

/// `self` with `values` written at `places`, which are first set to `start` if that is given. The in-place form writes
/// into `self`'s storage, so that it costs no more than what it writes.
Value scattered(OpCall& call, const Places& places, Value values, Combine combine, std::optional<Value> start = {}) {
  support_only(values.dtype() == call.result_dtype() && values.shape().size() <= places.shape.size());
  const auto storage = call.written_storage();
  if (storage && is_half(storage->first.dtype())) {
    support_only(!combine);
    values = cast(values, storage->first.dtype());
  }
  Destination destination = storage ? Destination{storage->first, storage->second} : Destination::copy_of(call.self());
  if (start) destination = destination.with(places, *start, {});
  destination = destination.with(places, values, combine);
  if (storage) call.replace_storage(destination.whole);
  return destination.tensor();
}

Places places_along(Value x, std::int64_t dim, Value indices, const Sizes& shape) {
  Dims kept = dims_from(0, x.rank());
  kept[dim] = -1;
  return {{dim}, {indices}, shape, kept};
}

/// For a vector `index`, each of whose elements names a whole slice of `self`.
Places indexed_slices(OpCall& call, bool wraps = false) {
  const Value x = call.self();
  support_only(x.rank() > 0);
  const std::int64_t dim = x.dim(call.integer("dim"));
  const Value indices = checked(call, call.tensor("index"), x.size(dim), wraps);
  Sizes shape = x.shape();
  Sizes index_shape(shape.size(), 1);
  shape[dim] = index_shape[dim] = indices.count();
  return places_along(x, dim, reshape(indices, index_shape), shape);
}

/// For an `index` of `self`'s rank, each of whose elements names one element.
Places indexed_elements(OpCall& call) {
  const Value x = call.self();
  const Value index = call.tensor("index");
  support_only(x.rank() > 0 && index.rank() == x.rank());
  const std::int64_t dim = x.dim(call.integer("dim"));
  for (std::int64_t d = 0; d < x.rank(); ++d) support_only(d == dim || index.size(d) <= x.size(d));
  return places_along(x, dim, checked(call, index, x.size(dim)), index.shape());
}

/// The corner of `src` that has an index for each element.
Value indexed_corner(const OpCall& call, const Places& places) {
  Value source = call.tensor("src");
  support_only(source.shape().size() == places.shape.size());
  for (std::int64_t d = 0; d < source.rank(); ++d) {
    support_only(places.shape[d] <= source.size(d));
    source = slice(source, d, 0, places.shape[d]);
  }
  return source;
}

Decomposition write_slices(Combine combine) {
  return [combine](OpCall& c) {
    const Places places = indexed_slices(c);
    Value source = c.tensor("source");
    support_only(agree(source.shape(), places.shape));
    if (c.has("alpha") && c.number("alpha") != ir::Number(std::int64_t{1}))
      source = source * c.operand("alpha", source.dtype());
    return scattered(c, places, source, combine);
  };
}

Results fill_slices(OpCall& call) {
  // Eager rejects a tensor's value that the result's dtype cannot hold.
  support_only(!call.is_tensor("value") || call.tensor("value").dtype() == call.result_dtype());
  return scattered(call, indexed_slices(call, true), call.operand("value", call.result_dtype()), {});
}

/// Covers `x[mask] = number`.
Value put_under_mask(const OpCall& call, Value mask) {
  const Value x = call.self();
  const Value value = call.tensor("values");
  support_only(!call.flag("accumulate") && value.rank() == 0 && value.dtype() == x.dtype());
  Sizes leading = mask.shape();
  leading.resize(x.shape().size(), 1);
  return where(reshape(mask, leading), value, x);
}

Results put_at_indices(OpCall& call) {
  const std::vector<std::optional<Value>> given = call.optional_tensors("indices");
  const std::optional<Value> only = given.size() == 1 ? given.front() : std::nullopt;
  if (only && only->dtype() == DType::Bool) return put_under_mask(call, *only);
  return scattered(call, advanced_places(call, call.self()), call.tensor("values"),
                   call.flag("accumulate") ? Combine(ScalarOp::Add) : std::nullopt);
}

ScalarOp reduction_named(std::string_view name) {
  if (name == "sum" || name == "add" || name == "mean") return ScalarOp::Add;
  if (name == "prod" || name == "multiply") return ScalarOp::Mul;
  if (name == "amax" || name == "max") return ScalarOp::Max;
  support_only(name == "amin" || name == "min");
  return ScalarOp::Min;
}

Decomposition write_elements(Combine combine) {
  return [combine](OpCall& c) {
    const Places places = indexed_elements(c);
    const Value values = c.has("src") ? indexed_corner(c, places) : c.operand("value", c.result_dtype());
    return scattered(c, places, values, c.has("reduce") ? reduction_named(c.text("reduce")) : combine);
  };
}

ir::Number neutral_element(ScalarOp op, DType dtype) {
  if (op == ScalarOp::Add || op == ScalarOp::Mul) return op == ScalarOp::Mul ? 1.0 : 0.0;
  if (is_float(dtype)) return op == ScalarOp::Min ? kInfinity : -kInfinity;
  const std::int64_t spare_bits = 64 - 8 * size_of(dtype) - (is_signed_integer(dtype) ? 0 : 1);
  const std::int64_t highest = std::numeric_limits<std::int64_t>::max() >> spare_bits;
  return op == ScalarOp::Min ? highest : is_signed_integer(dtype) ? -highest - 1 : std::int64_t{0};
}

/// Compares the text, which tells -0 from 0.
bool is_all(Value x, const ir::Number& number) {
  const auto* held = x.node().as<ir::Constant>();
  return held != nullptr && ir::to_text(held->value) == ir::to_text(number);
}

/// How many values meet at each element of `x`, counted once along a dimension that an expanded index covers.
Value arrivals(Value x, Places places, double initial) {
  Value& index = places.indices.front();
  index = unexpanded(index);
  Sizes shape = x.shape();
  for (const std::int64_t d : places.kept) {
    if (d >= 0 && index.size(d) == 1 && places.shape[d] == shape[d]) shape[d] = places.shape[d] = 1;
  }
  const Destination counts = Destination::copy_of(constant(x.graph(), initial, x.dtype(), shape));
  return counts.with(places, constant(x.graph(), 1.0, x.dtype()), ScalarOp::Add).tensor();
}

Results reduce_elements(OpCall& call) {
  const Value x = call.self();
  const Places places = indexed_elements(call);
  const Value values = indexed_corner(call, places);
  const ScalarOp op = reduction_named(call.text("reduce"));
  const bool includes_self = call.flag("include_self");

  std::optional<Value> start;
  if (!includes_self) {
    const Value neutral = constant(x.graph(), neutral_element(op, x.dtype()), x.dtype());
    if (!is_all(x, neutral.node().as<ir::Constant>()->value)) start = neutral;
  }
  if (call.text("reduce") != "mean") return scattered(call, places, values, op, start);

  support_only(values.dtype() == floating(x).dtype());
  Destination sums = Destination::copy_of(x);
  if (start) sums = sums.with(places, *start, {});
  return sums.with(places, values, op).tensor() / maximum(arrivals(x, places, includes_self ? 1 : 0), 1);
}

Results embedding_gradient(OpCall& call) {
  support_only(!call.flag("scale_grad_by_freq"));
  const Sizes& table = call.result_shape();
  const Value given = checked(call, call.tensor("indices"), table[0]);
  const Value indices = reshape(given, {given.count(), 1});
  Value rows = reshape(floating(call.tensor("grad_output")), {given.count(), table[1]});
  if (call.size("padding_idx") >= 0) rows = where(equal(indices, call.size("padding_idx")), 0, rows);
  const Value zeros = constant(call.graph(), 0.0, rows.dtype(), table);
  return Destination::copy_of(zeros).with(places_along(zeros, 0, indices, rows.shape()), rows, ScalarOp::Add).tensor();
}

}  // namespace

OpTable scatter_ops() {
  return {
      {"index_add", write_slices(ScalarOp::Add)},
      {"index_copy", write_slices({})},
      {"index_fill", fill_slices},
      {"index_put", put_at_indices},
      {"_index_put_impl", put_at_indices},
      {"embedding_dense_backward", embedding_gradient},
      {"scatter", write_elements({})},
      {"scatter_add", write_elements(ScalarOp::Add)},
      {"scatter_reduce", reduce_elements},
  };
}

}  // namespace kiln::decompose
