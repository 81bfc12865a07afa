#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <variant>
#include <vector>

#include "compiler/ir/dtype.h"
#include "compiler/ir/placement.h"
#include "compiler/ir/recording.h"
#include "compiler/ir/scalar_op.h"

namespace kiln::ir {

using NodeId = std::int32_t;
/// A double for the floating-point dtypes, an integer for the others.
using Number = std::variant<std::int64_t, double>;

/// The narrow form in which products may hold a weight. Each loses at least as much as the one before.
enum class Encoding : std::uint8_t {
  None,
  /// These two types hold each of its values exactly, and the other factor is not rounded.
  LosslessFloat16,
  LosslessBFloat16,
  BFloat16,
  Int8,
  Int4,
};

constexpr bool is_lossless(Encoding encoding) { return encoding > Encoding::None && encoding < Encoding::BFloat16; }

/// How the weights of one result lie in words: so many of them share a scale, or for bfloat16 a word.
struct WordFormat {
  Encoding encoding = Encoding::BFloat16;
  std::int64_t group = 2;
};

// The primitives. A node is a pure array whose elements are numbered in row-major order; that number is a "position".

/// The memory of an input or capture, as the call begins.
struct Source {
  StorageId storage = 0;
  /// A weight: what is computed from such sources alone may be computed once.
  bool foldable = false;
  Encoding encoding = Encoding::None;
};
/// The result of a subgraph that is computed once, by its number.
struct Folded {
  std::int32_t index = 0;
};
struct Constant {
  Number value;
};
/// Each element's own position.
struct Iota {};
/// The operand's elements at the positions that `layout` names. Never stored: it becomes index arithmetic.
struct View {
  Placement layout;
};
/// Operands have the node's shape.
struct Pointwise {
  ScalarOp op = ScalarOp::Cast;
};
/// Combines each run of `extent` elements of the operand into one.
struct Reduce {
  ScalarOp op = ScalarOp::Add;
  Size extent = 1;
  /// Above 0, this is a contraction: it sums a product whose last factor is laid out for register tiles this wide.
  /// The product may be a scale times a sum of further products. See `find_tile_nodes`.
  std::int64_t tile_width = 0;
};
/// Combines runs of the first operand's rows, [items, columns], into [runs, columns], each from its first row on. The
/// other two operands have the node's shape, and say where each run begins and ends. They are clamped to the rows.
struct RaggedReduce {
  ScalarOp op = ScalarOp::Add;
};
/// Each element of the operand, combined with all before it along `dim`. Floats are combined in float64.
struct Prefix {
  ScalarOp op = ScalarOp::Add;
  std::int64_t dim = 0;
};
/// [batch, m, k] by [batch, k, n], where the second batch may be a factor of the first, and then repeats.
/// Operands of int32 are `pairs_along` k, and give float32. `pack_contractions` turns it into a `Reduce`.
struct MatMul {
  /// Whether the second operand may take the encoding of the weights that it comes from.
  bool may_encode = true;
  /// For a convolution's product, the length of the runs along k that belong to one pixel.
  std::int64_t channels = 0;
};
/// The matrix, [n, k], that its operand holds as `encode` lays it out. `pack_contractions` turns it into primitives.
struct Decoded {
  WordFormat format;
};
/// The first operand's elements at `layout`'s positions, each moved by one index for each further operand.
struct Gather {
  struct Axis {
    Size stride;
    Size extent;  ///< The index is clamped to lie below this.
  };
  Placement layout;
  std::vector<Axis> axes;
};
/// The first operand's bytes, with the second operand's elements written over them in row-major order: at `layout`'s
/// positions, each moved by one index for each further operand. Two elements may meet at a position only if they
/// differ in no dimension but those whose stride is 0.
struct Scatter {
  Placement layout;
  std::vector<Gather::Axis> axes;
  /// Of what a position holds and the element, in that order. Without it, the element replaces what is there.
  std::optional<ScalarOp> combine;
};
/// Its operands, which have one shape, along a new first dimension. One kernel computes them all, sharing what they
/// share.
struct Stack {};
/// A buffer of its own, into which each operand is written at its layout. Pieces do not overlap, and what none covers
/// is unspecified.
struct Assemble {
  std::vector<Placement> pieces;
};
/// A copy of the operand, which an `Aten` node writes.
struct Update {};
/// The first operand; or the second, in the rare call in which the third, which has one element, is true. What only the
/// second needs costs the other calls neither time nor packed weights: see `find_conditions`.
struct Repair {};
/// The operand's bytes as another dtype.
struct Reinterpret {};
/// A node of the trace that ATen runs. Operands are the contents of the storages that it uses.
struct Aten {
  std::int32_t node = 0;
  std::vector<StorageId> storages;
  /// It gives the same tensors for the same operands, and does nothing else.
  bool pure = false;
};
/// The contents of a storage that an `Aten` operand made or wrote.
struct AtenResult {
  StorageId storage = 0;
};
/// Stops the plan, before it has any effect, unless its one-element operand is true.
struct Guard {
  std::int32_t node = 0;
  /// Eager would raise an error here, rather than take another path.
  bool fault = false;
};
/// Ends the forward pass, whose outputs are its operands. The nodes after it run when the caller asks for gradients.
struct Handover {
  /// The caller's storages that will then be as they are now. Any other may have changed.
  std::vector<StorageId> held;
};

// Loops. The nodes that depend on a `Carried` are computed once for each turn, and lie between it and its `Scan`. Loops
// do not nest.

/// A loop's state as a turn begins. In the first turn that is the operand.
struct Carried {
  Size turns;
};
/// The first operand's row for this turn of the loop whose `Carried` is the second.
struct Turn {
  /// The first turn takes the last row.
  bool backwards = false;
};
/// Ends the loop of its first operand. The second, an `Assemble` of one piece, is the next turn's state. The result is
/// all the states, [turns + 1, ...], from the initial one on. A third operand says for each turn how many of the
/// state's rows are needed, which leaves the later ones unspecified.
struct Scan {};

// Layers: ops whose best form depends on the CPU. They stay whole until `expand_layers` turns them into primitives.

/// An image, [batch, spatial..., channels], by filters, [out, in, window...]. The result is channels-last too. A third
/// operand holds a factor for each filter.
struct Convolution {
  Sizes stride;
  Sizes dilation;
  /// The zeros before each spatial dimension. Those after it follow from the result's shape.
  Sizes padding;
  std::int64_t groups = 1;
};
/// The gradient of a convolution's filters, from its image and the gradient of its result.
struct FilterGradient {
  Convolution convolution;
};
/// Of [batch, queries, depth], [batch, depth, keys] and [batch, keys, columns]. A fourth operand is added to the
/// scores.
struct Attention {
  double scale = 1;
  bool causal = false;
};
class Value;
/// All the states of a recurrent layer in one direction, [steps + 1, parts, batch, units]. The operands are the initial
/// state, the inputs' share of the gates as [steps, batch, gates], and the hidden state's weights and bias.
///
/// Where the sequences differ in length, the inputs' share is a list of rows. A fifth operand, [steps, batch], then
/// picks from these, and a sixth says for each step how many sequences still run. The others' states are unspecified.
struct Recurrence {
  /// Works unit by unit, on any leading dimensions. The parts of its result are along dimension 1.
  using Cell = Value (*)(Value from_input, Value from_hidden, const std::vector<Value>& state);
  Cell cell = nullptr;
  bool backwards = false;
};

using Op = std::variant<Source, Folded, Constant, Iota, View, Pointwise, Reduce, RaggedReduce, Prefix, MatMul, Decoded,
                        Gather, Scatter, Stack, Assemble, Update, Repair, Reinterpret, Aten, AtenResult, Guard,
                        Handover, Carried, Turn, Scan, Convolution, FilterGradient, Attention, Recurrence>;

/// Nodes that a thread had better take through together, piece by piece, than compute one after another. Each falls
/// into `tasks` equal runs of elements, of which the runs with one number need only each other. What nothing else uses
/// then needs room for one run on each thread. It is a hint: lowering checks it, kernel by kernel.
struct Strip {
  /// 0 for a node that is in none.
  std::int32_t number = 0;
  Size tasks;
  bool operator==(const Strip&) const = default;
};

struct Node {
  Op op;
  DType dtype = DType::Float32;
  Sizes shape;
  std::vector<NodeId> operands;
  /// The node of the trace that this one came from.
  std::int32_t origin = -1;
  Strip strip;

  template <typename T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&op);
  }
  template <typename... T>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<T>(op) || ...);
  }
  [[nodiscard]] Size count() const { return count_of(shape); }
  [[nodiscard]] Size bytes() const { return count() * size_of(dtype); }
  /// Whether it must run even where nothing uses it. An `Aten` node may raise, draw numbers or give another size.
  [[nodiscard]] bool has_effect() const { return is<Aten, Guard, Handover>(); }
  [[nodiscard]] bool is_contraction() const { return is<Reduce>() && as<Reduce>()->tile_width > 0; }
  [[nodiscard]] bool computes(ScalarOp scalar) const { return is<Pointwise>() && as<Pointwise>()->op == scalar; }
  [[nodiscard]] bool is_cast() const { return computes(ScalarOp::Cast) || computes(ScalarOp::LooseCast); }
};

/// Whether to store `part` rather than keep a second copy of `whole`.
inline bool is_small_beside(const Node& part, const Node& whole) {
  return part.bytes().typical() * 2 < whole.bytes().typical();
}

/// Pure values in an order in which they can be computed.
class Graph {
 public:
  /// Gives the node the current `origin` and `strip`, unless it has them. References to other nodes stay valid.
  NodeId add(Node node);
  /// Makes a new strip the current one.
  void begin_strip(Size tasks) { strip = {++strips_, tasks}; }
  /// An empty graph whose strips will not clash with this one's.
  [[nodiscard]] Graph successor() const;

  const Node& operator[](NodeId id) const { return nodes_[id]; }
  [[nodiscard]] NodeId size() const { return static_cast<NodeId>(nodes_.size()); }

  /// The first node below `id` that is not a view.
  [[nodiscard]] NodeId under_views(NodeId id) const;
  /// The first node below `id` that is not a view of all its operand's elements in the same order.
  [[nodiscard]] NodeId under_reshapes(NodeId id) const;

  /// None is a view, but for reshapes.
  std::vector<NodeId> outputs;
  std::int32_t origin = -1;
  Strip strip;

 private:
  std::deque<Node> nodes_;
  std::int32_t strips_ = 0;
};

/// The nodes that are added to a graph while this lives are a strip of `tasks` tasks, if that is given.
class StripScope {
 public:
  StripScope(Graph& graph, std::optional<Size> tasks) : graph_(graph) {
    if (tasks) graph.begin_strip(*tasks);
  }
  ~StripScope() { graph_.strip = {}; }
  StripScope(const StripScope&) = delete;
  StripScope& operator=(const StripScope&) = delete;

 private:
  Graph& graph_;
};

/// For each node, the condition of a `Repair` without which nothing needs it, if that comes before it; or -1.
std::vector<NodeId> find_conditions(const Graph& graph);

/// For each node, whether it has a value for each turn of a loop.
std::vector<bool> find_repeated(const Graph& graph);

/// For each node, whether a contraction reaches it through no view. Such a node has an element for every product, so it
/// is only ever computed in the registers of a tile.
std::vector<bool> find_tile_nodes(const Graph& graph);

/// Throws `InternalError` where a node breaks its primitive's rules. Above all, no index leaves its operand.
void verify(const Graph& graph);

}  // namespace kiln::ir
