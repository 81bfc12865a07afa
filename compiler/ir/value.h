#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "compiler/ir/graph.h"

namespace kiln::ir {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A node of a graph under construction, with array operations that add more nodes.
///
/// These functions choose layouts as they go: an operation on a permuted view is done in the order in which its operand
/// lies in memory, and its result is a permuted view in turn. So what a convolution leaves channels-last stays so.
class Value {
 public:
  Value(Graph& graph, NodeId id) : graph_(&graph), id_(id) {}

  [[nodiscard]] Graph& graph() const { return *graph_; }
  [[nodiscard]] NodeId id() const { return id_; }
  [[nodiscard]] const Node& node() const { return (*graph_)[id_]; }
  [[nodiscard]] DType dtype() const { return node().dtype; }
  [[nodiscard]] const Sizes& shape() const { return node().shape; }
  [[nodiscard]] Size count() const { return node().count(); }
  [[nodiscard]] std::int64_t rank() const { return std::ssize(shape()); }
  /// Dimensions count from the end where they are negative, here and below.
  [[nodiscard]] std::int64_t dim(std::int64_t d) const { return d < 0 ? d + rank() : d; }
  [[nodiscard]] Size size(std::int64_t d) const { return shape().at(dim(d)); }
  /// Where its elements lie in the node that it is a view of, or in itself.
  [[nodiscard]] Placement layout() const;

 private:
  Graph* graph_;
  NodeId id_;
};

Value make(Graph& graph, Node node);
/// A node of its first operand's dtype.
Value make(Op op, const Sizes& shape, const std::vector<Value>& operands);
Value constant(Graph& graph, Number value, DType dtype, const Sizes& shape = {});
/// A size as a number, which need not be a constant.
Value value_of(Graph& graph, Size size, DType dtype);
Value iota(Graph& graph, const Sizes& shape);
/// Each element's index along one dimension.
Value index_along(Graph& graph, const Sizes& shape, std::int64_t dim);

// Views.
Value view(Value x, const Placement& layout);
Value reshape(Value x, const Sizes& shape);
Value permute(Value x, const Dims& order);
Value transpose(Value x, std::int64_t a, std::int64_t b);
Value move_dim(Value x, std::int64_t from, std::int64_t to);
/// Makes two dimensions of one, of which the first has size `outer`.
Value split_dim(Value x, std::int64_t dim, Size outer);
Value slice(Value x, std::int64_t dim, Size start, Size length, Size step = 1);
Value select(Value x, std::int64_t dim, Size index);
Value unsqueeze(Value x, std::int64_t dim);
Value broadcast_to(Value x, const Sizes& shape);
Sizes broadcast_shapes(const Sizes& a, const Sizes& b);

struct Windows {
  Sizes kernel;
  Sizes stride;
  Sizes dilation;
  Sizes positions;
};
/// How far the windows reach past the end of `size` elements that have `before` more in front, along dimension `d`.
Size overhang(const Windows& windows, std::int64_t d, Size before, Size size);
/// Views `x`'s dimensions from `first` on as `positions` windows of `kernel` elements each. The positions take those
/// dimensions' places, and the windows' own dimensions come last.
Value windows_of(Value x, std::int64_t first, const Windows& windows);

/// An operand of a pointwise op: a value, or a number that takes the dtype of the values beside it.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor): `x * 0.5` is the point.
  Operand(Value value) : value(value) {}
  Operand(Size size) : size(size) {}
  Operand(double number) : number(number) {}
  Operand(std::integral auto number) : number(static_cast<std::int64_t>(number)) {}
  // NOLINTEND(google-explicit-constructor)
  std::optional<Value> value;
  std::optional<Size> size;
  Number number;
};

/// Broadcasts its operands.
Value pointwise(ScalarOp op, const std::vector<Operand>& operands);
Value cast(Value x, DType dtype);
/// The same, with `LooseCast` between a half and float32.
Value loose_cast(Value x, DType dtype);
Value bits(Value x);

/// Keeps arithmetic on sizes alone from being taken for an operation on arrays.
template <typename A, typename B>
concept HasValue = std::same_as<A, Value> || std::same_as<B, Value>;

template <typename A, HasValue<A> B>
Value operator+(A a, B b) {
  return pointwise(ScalarOp::Add, {a, b});
}
template <typename A, HasValue<A> B>
Value operator-(A a, B b) {
  return pointwise(ScalarOp::Sub, {a, b});
}
template <typename A, HasValue<A> B>
Value operator*(A a, B b) {
  return pointwise(ScalarOp::Mul, {a, b});
}
template <typename A, HasValue<A> B>
Value operator/(A a, B b) {
  return pointwise(ScalarOp::Div, {a, b});
}
inline Value operator&(Value a, Value b) { return pointwise(ScalarOp::And, {a, b}); }
inline Value operator|(Value a, Value b) { return pointwise(ScalarOp::Or, {a, b}); }
inline Value operator-(Value a) { return pointwise(ScalarOp::Neg, {a}); }
inline Value operator~(Value a) { return pointwise(ScalarOp::Not, {a}); }
inline Value equal(Operand a, Operand b) { return pointwise(ScalarOp::Equal, {a, b}); }
inline Value not_equal(Operand a, Operand b) { return pointwise(ScalarOp::NotEqual, {a, b}); }
inline Value less(Operand a, Operand b) { return pointwise(ScalarOp::Less, {a, b}); }
inline Value less_equal(Operand a, Operand b) { return pointwise(ScalarOp::LessEqual, {a, b}); }
inline Value minimum(Operand a, Operand b) { return pointwise(ScalarOp::Min, {a, b}); }
inline Value maximum(Operand a, Operand b) { return pointwise(ScalarOp::Max, {a, b}); }
inline Value mul_add(Operand a, Operand b, Operand c) { return pointwise(ScalarOp::MulAdd, {a, b, c}); }
inline Value where(Value condition, Operand a, Operand b) { return pointwise(ScalarOp::Select, {condition, a, b}); }
inline Value apply(ScalarOp op, Value x) { return pointwise(op, {x}); }
inline Value abs(Value x) { return apply(ScalarOp::Abs, x); }
inline Value is_nan(Value x) { return not_equal(x, x); }
inline Value is_inf(Value x) { return equal(abs(x), kInfinity); }

/// The reduced dimensions stay, with size 1.
Value reduce(ScalarOp op, Value x, const Dims& dims);
/// For each of a vector of `begins`, combines the rows of a matrix from there up to the same element of `ends`.
Value reduce_ragged(ScalarOp op, Value rows, Value begins, Value ends);
/// Each element, combined with all before it along `dim`.
Value prefix(ScalarOp op, Value x, std::int64_t dim);
/// The largest element, or 0 where it is infinite: what to subtract before `exp` so that a sum does not overflow.
Value finite_peak(Value x, const Dims& dims);

/// For a node of a register tile. The operands have one shape, and keep their order of dimensions.
Value in_tile(ScalarOp op, DType dtype, const std::vector<Value>& operands);
/// Sums `a * b` over its last `dims` dimensions in register tiles, `tile_width` wide along the last one that is left.
/// `b` may be a half, or both may be pairs as in `MatMul`.
Value contract(Value a, Value b, std::int64_t dims, std::int64_t tile_width);
/// [batch, m, k] by [batch, k, n].
Value matmul(Value a, Value b, MatMul op = {});

/// `x` at one index for each of `dims`. The indices broadcast to `shape`, whose dimension `d` runs along `x`'s
/// dimension `kept[d]`, or along none where that is -1.
Value gather(Value x, const Dims& dims, const std::vector<Value>& indices, const Sizes& shape, const Dims& kept);
/// `x` at a vector of indices along one dimension.
Value index_select(Value x, std::int64_t dim, Value indices);

/// `base` with `values` written over it, as an array of `shape` and of their dtype. Its operands are broadcast.
Value scatter(Value base, const Sizes& shape, Scatter op, Value values, const std::vector<Value>& indices = {});

/// `usual`, unless `condition` holds. The nodes for `rare` are skipped otherwise, if they were added after `condition`.
Value repair(Value usual, Value rare, Value condition);

/// For a few values that are best computed together. `concat` gives each piece a kernel of its own.
Value stack(const std::vector<Value>& values);
Value concat(const std::vector<Value>& pieces, std::int64_t dim);
/// Adds `before[d]` and `after[d]` elements to each dimension.
Value pad(Value x, const Sizes& before, const Sizes& after, Number fill);
/// The same, into a row-major buffer whatever `x`'s layout.
Value pad_row_major(Value x, const Sizes& before, const Sizes& after, Number fill);
/// `x`, such that its elements can be found in memory in row-major order.
Value storable(Value x);
/// `x` in a row-major buffer of its own.
Value stored(Value x);

}  // namespace kiln::ir
