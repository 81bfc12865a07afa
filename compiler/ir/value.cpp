#include "compiler/ir/value.h"

#include <algorithm>
#include <utility>

#include "compiler/ir/internal_error.h"

namespace kiln::ir {
namespace {

Value unpermute(Value x, const Dims& order) {
  Dims inverse(order.size());
  for (std::size_t d = 0; d < order.size(); ++d) inverse[order[d]] = static_cast<std::int64_t>(d);
  return permute(x, inverse);
}

bool is_broadcast(const Placement& layout) {
  for (std::size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.sizes[d] != 1 && layout.strides[d] == 0) return true;
  }
  return false;
}

/// The order of dimensions in which to work on `values`. A computed value decides before an input does, since more
/// work is likely to follow in its layout.
Dims memory_order(const std::vector<Value>& values) {
  std::optional<Placement> chosen;
  for (const Value& x : values) {
    if (x.node().is<Constant>() || is_broadcast(x.layout())) continue;
    const bool computed = !x.graph()[x.graph().under_views(x.id())].is<Source, AtenResult>();
    if (computed || !chosen) chosen = x.layout();
    if (computed) break;
  }
  Dims order = dims_from(0, values.front().rank());
  if (!chosen) return order;
  // Dimensions of size 1 keep their places, so that equal layouts give equal nodes.
  Dims sorted = chosen->dimension_order();
  std::erase_if(sorted, [&](std::int64_t d) { return chosen->sizes[d] == 1; });
  auto next = sorted.begin();
  for (std::int64_t& d : order) {
    if (chosen->sizes[d] != 1) d = *next++;
  }
  return order;
}

Value add_pointwise(ScalarOp op, DType dtype, const std::vector<Value>& operands) {
  const Dims order = memory_order(operands);
  Node node{Pointwise{op}, dtype, {}, {}};
  for (const Value& operand : operands) node.operands.push_back(permute(operand, order).id());
  Graph& graph = operands.front().graph();
  node.shape = graph[node.operands.front()].shape;
  return unpermute(make(graph, std::move(node)), order);
}

/// Writes each value at its layout in a new array, which lies in memory in `order`.
Value assemble(const Sizes& shape, const Dims& order, const std::vector<std::pair<Value, Sizes>>& values_and_corners) {
  const Placement whole = Placement::row_major(Placement::row_major(shape).permuted(order).sizes);
  Assemble op;
  std::vector<NodeId> operands;
  for (const auto& [value, corner] : values_and_corners) {
    if (value.count() == 0) continue;
    const Value piece = permute(value, order);
    Placement layout{piece.shape(), whole.strides, 0};
    for (std::size_t d = 0; d < order.size(); ++d) layout.offset += corner[order[d]] * whole.strides[d];
    op.pieces.push_back(std::move(layout));
    operands.push_back(piece.id());
  }
  const Value first = values_and_corners.front().first;
  return unpermute(make(first.graph(), {std::move(op), first.dtype(), whole.sizes, std::move(operands)}), order);
}

Value pad_in_order(Value x, const Sizes& before, const Sizes& after, Number fill, const Dims& order) {
  Sizes shape = x.shape();
  for (std::size_t d = 0; d < shape.size(); ++d) shape[d] += before[d] + after[d];
  if (shape == x.shape()) return x;

  // Peel the two borders off each dimension in turn, outermost first, so that they are long runs of memory.
  std::vector<std::pair<Value, Sizes>> placed;
  Sizes rest = shape;
  Sizes corner(shape.size(), 0);
  for (const std::int64_t d : order) {
    rest[d] = before[d];
    placed.emplace_back(constant(x.graph(), fill, x.dtype(), rest), corner);
    rest[d] = after[d];
    corner[d] = before[d] + x.size(d);
    placed.emplace_back(constant(x.graph(), fill, x.dtype(), rest), corner);
    rest[d] = x.size(d);
    corner[d] = before[d];
  }
  placed.emplace_back(x, corner);
  return assemble(shape, order, placed);
}

}  // namespace

Placement Value::layout() const {
  return node().is<View>() ? node().as<View>()->layout : Placement::row_major(shape());
}

Value make(Graph& graph, Node node) { return {graph, graph.add(std::move(node))}; }

Value make(Op op, const Sizes& shape, const std::vector<Value>& operands) {
  Node node{std::move(op), operands.front().dtype(), shape, {}};
  for (const Value& operand : operands) node.operands.push_back(operand.id());
  return make(operands.front().graph(), std::move(node));
}

Value constant(Graph& graph, Number value, DType dtype, const Sizes& shape) {
  const auto as = [&]<typename T>(T) { return std::visit([](auto number) { return static_cast<T>(number); }, value); };
  if (dtype == DType::Float32) {
    value = static_cast<double>(as(float{}));
  } else if (dtype == DType::Float64) {
    value = as(double{});
  } else {
    value = dtype == DType::Bool ? std::int64_t{as(double{}) != 0} : as(std::int64_t{});
  }
  return make(graph, {Constant{value}, dtype, shape, {}});
}

Value value_of(Graph& graph, Size size, DType dtype) {
  if (size.is_constant()) return constant(graph, size.fixed(), dtype);
  const Value magnitude = view(iota(graph, {abs(size) + 1}), {{}, {}, abs(size)});
  return cast(size < 0 ? -magnitude : magnitude, dtype);
}

Value iota(Graph& graph, const Sizes& shape) { return make(graph, {Iota{}, DType::Int64, shape, {}}); }

Value index_along(Graph& graph, const Sizes& shape, std::int64_t dim) {
  Placement layout{shape, Sizes(shape.size(), 0), 0};
  layout.strides.at(dim) = 1;
  return view(iota(graph, {shape[dim]}), layout);
}

Value view(Value x, const Placement& layout) {
  if (layout.sizes == x.shape() && layout.offset == 0 && layout.is_row_major()) return x;
  if (const auto* op = x.node().as<Constant>()) return constant(x.graph(), op->value, x.dtype(), layout.sizes);
  if (const auto* inner = x.node().as<View>()) {
    if (const auto both = compose(layout, inner->layout)) return view({x.graph(), x.node().operands[0]}, *both);
  }
  Placement canonical = layout;
  for (std::size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.sizes[d] == 1) canonical.strides[d] = 0;
  }
  return make(View{std::move(canonical)}, layout.sizes, {x});
}

Value reshape(Value x, const Sizes& shape) {
  check(agree(count_of(shape), x.count()), "a reshape changes the number of elements");
  return view(x, Placement::row_major(shape));
}

Value permute(Value x, const Dims& order) { return view(x, Placement::row_major(x.shape()).permuted(order)); }

Value transpose(Value x, std::int64_t a, std::int64_t b) {
  Dims order = dims_from(0, x.rank());
  std::swap(order.at(x.dim(a)), order.at(x.dim(b)));
  return permute(x, order);
}

Value move_dim(Value x, std::int64_t from, std::int64_t to) {
  Dims order = dims_from(0, x.rank());
  order.erase(order.begin() + x.dim(from));
  order.insert(order.begin() + x.dim(to), x.dim(from));
  return permute(x, order);
}

Value split_dim(Value x, std::int64_t dim, Size outer) {
  Sizes shape = x.shape();
  shape[dim] /= outer;
  shape.insert(shape.begin() + dim, outer);
  return reshape(x, shape);
}

Value slice(Value x, std::int64_t dim, Size start, Size length, Size step) {
  dim = x.dim(dim);
  Placement layout = Placement::row_major(x.shape());
  layout.offset = start * layout.strides.at(dim);
  layout.sizes[dim] = length;
  layout.strides[dim] *= step;
  return view(x, layout);
}

Value select(Value x, std::int64_t dim, Size index) {
  Sizes shape = x.shape();
  shape.erase(shape.begin() + x.dim(dim));
  return reshape(slice(x, dim, index, 1), shape);
}

Value unsqueeze(Value x, std::int64_t dim) {
  Sizes shape = x.shape();
  shape.insert(shape.begin() + (dim < 0 ? dim + x.rank() + 1 : dim), 1);
  return reshape(x, shape);
}

Value broadcast_to(Value x, const Sizes& shape) {
  check(x.shape().size() <= shape.size(), "a broadcast drops dimensions");
  const Sizes strides = strides_in_order(x.shape());
  const std::size_t added = shape.size() - strides.size();
  Placement layout{shape, Sizes(shape.size(), 0), 0};
  for (std::size_t d = 0; d < strides.size(); ++d) {
    if (x.shape()[d] == 1) continue;
    check(agree(x.shape()[d], shape[added + d]), "shapes do not broadcast");
    layout.strides[added + d] = strides[d];
  }
  return view(x, layout);
}

Sizes broadcast_shapes(const Sizes& a, const Sizes& b) {
  Sizes result = a.size() > b.size() ? a : b;
  const Sizes& shorter = a.size() > b.size() ? b : a;
  for (std::size_t d = 0; d < shorter.size(); ++d) {
    if (shorter[d] != 1) result[result.size() - shorter.size() + d] = shorter[d];
  }
  return result;
}

Size overhang(const Windows& windows, std::int64_t d, Size before, Size size) {
  const Size reach = (windows.positions[d] - 1) * windows.stride[d] + windows.dilation[d] * (windows.kernel[d] - 1) + 1;
  const Size over = reach - before - size;
  return generally_at_most(over, 0) ? 0 : generally_at_most(0, over) ? over : max(over, 0);
}

Value windows_of(Value x, std::int64_t first, const Windows& windows) {
  Placement layout = Placement::row_major(x.shape());
  for (std::size_t i = 0; i < windows.kernel.size(); ++i) {
    const Size stride = layout.strides[first + i];
    layout.sizes[first + i] = windows.positions[i];
    layout.strides[first + i] = stride * windows.stride[i];
    layout.sizes.push_back(windows.kernel[i]);
    layout.strides.push_back(stride * windows.dilation[i]);
  }
  return view(x, layout);
}

Value pointwise(ScalarOp op, const std::vector<Operand>& operands) {
  std::optional<Value> typed;
  Sizes shape;
  for (const Operand& operand : operands) {
    if (!operand.value) continue;
    shape = broadcast_shapes(shape, operand.value->shape());
    if (op != ScalarOp::Select || &operand != operands.data()) typed = operand.value;
  }
  if (!typed) throw InternalError("a pointwise op has no operand to take its dtype from");
  std::vector<Value> values;
  values.reserve(operands.size());
  for (const Operand& operand : operands) {
    const Value x = operand.value  ? *operand.value
                    : operand.size ? value_of(typed->graph(), *operand.size, typed->dtype())
                                   : constant(typed->graph(), operand.number, typed->dtype(), shape);
    values.push_back(broadcast_to(x, shape));
  }
  return add_pointwise(op, traits(op).gives.value_or(typed->dtype()), values);
}

Value cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if ((is_half(x.dtype()) || is_half(dtype)) && dtype != DType::Float32) x = cast(x, DType::Float32);
  return add_pointwise(ScalarOp::Cast, dtype, {x});
}

Value loose_cast(Value x, DType dtype) {
  if (x.dtype() == dtype || !(is_half(x.dtype()) || is_half(dtype))) return cast(x, dtype);
  return add_pointwise(ScalarOp::LooseCast, dtype, {is_half(dtype) ? cast(x, DType::Float32) : x});
}

Value bits(Value x) { return add_pointwise(ScalarOp::Bits, is_float(x.dtype()) ? DType::Int32 : DType::Float32, {x}); }

Value reduce(ScalarOp op, Value x, const Dims& dims) {
  std::vector<bool> reduced(x.shape().size());
  for (const std::int64_t d : dims) reduced.at(x.dim(d)) = true;
  Dims order = memory_order({x});
  std::ranges::stable_partition(order, [&](std::int64_t d) { return !reduced[d]; });

  Sizes shape;
  for (const std::int64_t d : order) shape.push_back(reduced[d] ? 1 : x.size(d));
  Size extent = 1;
  for (const std::int64_t d : order) extent *= reduced[d] ? x.size(d) : 1;
  if (extent == 1) return x;
  return unpermute(make(Reduce{op, extent}, shape, {permute(x, order)}), order);
}

Value reduce_ragged(ScalarOp op, Value rows, Value begins, Value ends) {
  const Sizes shape{begins.count(), rows.size(1)};
  const auto by_column = [&](Value bounds) { return broadcast_to(reshape(bounds, {shape[0], 1}), shape); };
  return make(RaggedReduce{op}, shape, {rows, by_column(begins), by_column(ends)});
}

Value prefix(ScalarOp op, Value x, std::int64_t dim) {
  if (x.size(dim) == 1) return x;
  const Dims order = memory_order({x});
  const Value in_order = permute(x, order);
  const std::int64_t along = std::ranges::find(order, x.dim(dim)) - order.begin();
  return unpermute(make(Prefix{op, along}, in_order.shape(), {in_order}), order);
}

Value finite_peak(Value x, const Dims& dims) {
  const Value peak = reduce(ScalarOp::Larger, x, dims);
  return where(is_inf(peak), 0, peak);
}

Value in_tile(ScalarOp op, DType dtype, const std::vector<Value>& operands) {
  Node node{Pointwise{op}, dtype, operands.front().shape(), {}};
  for (const Value& operand : operands) node.operands.push_back(operand.id());
  return make(operands.front().graph(), std::move(node));
}

Value contract(Value a, Value b, std::int64_t dims, std::int64_t tile_width) {
  const Sizes all = broadcast_shapes(a.shape(), b.shape());
  b = broadcast_to(b, all);
  if (is_half(b.dtype())) b = in_tile(ScalarOp::Cast, a.dtype(), {b});
  a = broadcast_to(a, all);
  const Value product = is_float(a.dtype()) ? in_tile(ScalarOp::Mul, a.dtype(), {a, b})
                                            : in_tile(ScalarOp::DotPairs, DType::Float32, {a, b});
  const Sizes shape(all.begin(), all.end() - dims);
  const Size extent = count_of({all.end() - dims, all.end()});
  if (extent == 1) return reshape(product, shape);
  return make(Reduce{ScalarOp::Add, extent, tile_width}, shape, {product});
}

Value matmul(Value a, Value b, MatMul op) {
  b = reshape(b, {b.size(0), a.size(2), b.size(2)});
  return make(
      a.graph(),
      {op, is_float(a.dtype()) ? a.dtype() : DType::Float32, {a.size(0), a.size(1), b.size(2)}, {a.id(), b.id()}});
}

Value gather(Value x, const Dims& dims, const std::vector<Value>& indices, const Sizes& shape, const Dims& kept) {
  // Where the result has x's rank, its dimensions are taken to be x's, and keep their order in memory.
  const Dims order = x.shape().size() == shape.size() ? memory_order({x}) : dims_from(0, std::ssize(shape));
  const Sizes strides = strides_in_order(x.shape());
  Gather op{{shape, {}, 0}, {}};
  for (const std::int64_t d : kept) op.layout.strides.push_back(d < 0 ? 0 : strides.at(d));
  op.layout = op.layout.permuted(order);
  std::vector<Value> operands{x};
  for (std::size_t i = 0; i < dims.size(); ++i) {
    op.axes.push_back({strides.at(x.dim(dims[i])), x.size(dims[i])});
    operands.push_back(permute(broadcast_to(cast(indices[i], DType::Int64), shape), order));
  }
  const Sizes permuted_shape = op.layout.sizes;
  return unpermute(make(std::move(op), permuted_shape, operands), order);
}

Value index_select(Value x, std::int64_t dim, Value indices) {
  dim = x.dim(dim);
  Sizes shape = x.shape();
  Sizes index_shape(shape.size(), 1);
  Dims kept = dims_from(0, std::ssize(shape));
  shape.at(dim) = index_shape.at(dim) = indices.count();
  kept[dim] = -1;
  return gather(x, {dim}, {reshape(indices, index_shape)}, shape, kept);
}

Value scatter(Value base, const Sizes& shape, Scatter op, Value values, const std::vector<Value>& indices) {
  Graph& graph = base.graph();
  base = storable(base);
  // A small part of the base is copied out first, so that the base can be written where it lies.
  const auto operand = [&](Value x) {
    const bool is_part =
        graph.under_views(x.id()) == graph.under_views(base.id()) && is_small_beside(x.node(), base.node());
    return broadcast_to(is_part ? stored(x) : x, op.layout.sizes).id();
  };
  std::vector<NodeId> operands{base.id(), operand(values)};
  for (const Value& index : indices) operands.push_back(operand(index));
  return make(graph, {std::move(op), values.dtype(), shape, std::move(operands)});
}

Value repair(Value usual, Value rare, Value condition) {
  return make(Repair{}, usual.shape(), {usual, reshape(rare, usual.shape()), condition});
}

Value stack(const std::vector<Value>& values) {
  Sizes shape = values.front().shape();
  shape.insert(shape.begin(), std::ssize(values));
  return make(Stack{}, shape, values);
}

Value concat(const std::vector<Value>& pieces, std::int64_t dim) {
  if (pieces.size() == 1) return pieces.front();
  dim = pieces.front().dim(dim);
  std::vector<std::pair<Value, Sizes>> placed;
  Sizes corner(pieces.front().shape().size(), 0);
  for (const Value& piece : pieces) {
    placed.emplace_back(piece, corner);
    corner[dim] += piece.size(dim);
  }
  Sizes shape = pieces.front().shape();
  shape[dim] = corner[dim];
  return assemble(shape, memory_order(pieces), placed);
}

Value pad(Value x, const Sizes& before, const Sizes& after, Number fill) {
  return pad_in_order(x, before, after, fill, memory_order({x}));
}

Value pad_row_major(Value x, const Sizes& before, const Sizes& after, Number fill) {
  return storable(pad_in_order(x, before, after, fill, dims_from(0, x.rank())));
}

Value storable(Value x) { return x.graph()[x.graph().under_reshapes(x.id())].is<View>() ? stored(x) : x; }

Value stored(Value x) { return make(Assemble{{Placement::row_major(x.shape())}}, x.shape(), {x}); }

}  // namespace kiln::ir
