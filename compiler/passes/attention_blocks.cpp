#include "compiler/passes/attention_blocks.h"

#include <utility>

#include "compiler/ir/panels.h"

namespace kiln::passes {
namespace {

/// Enough rows to repay reading all the keys and values.
constexpr std::int64_t kQueriesInABlock = 48;
/// Causal attention skips the keys that its queries cannot see, in this many lengths at most: each is more kernels.
constexpr std::int64_t kCausalLengths = 4;
constexpr std::int64_t kShortestCausalPart = 96;

Size count_blocks(Size queries) {
  const Size fewest = ceil_div(queries, kQueriesInABlock);
  return queries.is_constant() && queries % fewest != 0 && queries % (fewest + 1) == 0 ? fewest + 1 : fewest;
}

/// The last two round to bfloat16.
enum class Factors : std::uint8_t { Exact, Rounded, Pairs };

/// The operands of an `ir::Attention`, or a part or the blocks of them.
struct AttentionInputs {
  Value query;
  Value key;
  Value value;
  double scale = 1;
  std::optional<Value> bias;
  /// For a causal one: [batch, queries, 1], the last key that each query may see.
  std::optional<Value> horizon;
  Factors factors = Factors::Exact;
};

Value key_positions(Value x, Size count) { return cast(iota(x.graph(), {count}), DType::Int32); }

/// One of a product's factors, whose sum runs along `dim`.
Value factor(const AttentionInputs& in, Value x, std::int64_t dim, bool once) {
  if (in.factors == Factors::Exact) return x;
  return in.factors == Factors::Pairs ? pairs_along(x, dim, once) : rounded_as_pairs(x);
}

Value weighted_values(const AttentionInputs& in, Value positions) {
  Value scores = in.factors == Factors::Exact ? matmul(in.query * in.scale, in.key)
                                              : matmul(factor(in, in.query, 2, /*once=*/false), in.key) * in.scale;
  if (in.bias) scores = scores + *in.bias;
  if (in.horizon) scores = where(less(*in.horizon, positions), -ir::kInfinity, scores);
  // Dividing after the product is less work. A row that may see no key gives zeros, as eager's does.
  const Value weights = factor(in, apply(ScalarOp::Decay, scores - finite_peak(scores, {-1})), 2, /*once=*/true);
  constexpr std::int64_t kPairOfOnes = 0x3f803f80;
  const Value terms = in.factors == Factors::Pairs ? pointwise(ScalarOp::DotPairs, {weights, kPairOfOnes}) : weights;
  // In the dtype itself, as eager and the product below sum them.
  const Value total = reduce(ScalarOp::Add, terms, {-1});
  return matmul(weights, in.value) * where(equal(total, 0), 0, 1 / total);
}

/// For `queries` queries from `first` on, and the leading `keys` keys.
Value attend_part(AttentionInputs in, Size first, Size queries, Size keys) {
  in.query = slice(in.query, 1, first, queries);
  in.key = slice(in.key, 2, 0, keys);
  in.value = slice(in.value, 1, 0, keys);
  if (in.factors != Factors::Exact) in.value = stored(factor(in, in.value, 1, /*once=*/false));
  if (in.bias) in.bias = slice(slice(*in.bias, 1, first, queries), 2, 0, keys);
  if (in.horizon) in.horizon = slice(*in.horizon, 1, first, queries);
  const Value positions = key_positions(in.key, keys);
  if (!AttentionBlocks::are_worthwhile(queries)) return weighted_values(in, positions);

  const AttentionBlocks blocks(in.query.graph(), in.query.size(0), queries);
  in.query = blocks.by_query(in.query, in.query.size(2));
  in.key = blocks.for_each_block(in.key);
  in.value = blocks.for_each_block(in.value);
  if (in.bias) in.bias = blocks.by_query(*in.bias, keys);
  if (in.horizon) in.horizon = blocks.by_query(*in.horizon, 1);
  return blocks.join(weighted_values(in, positions));
}

}  // namespace

Value expand(const ir::Attention& op, const Sizes& shape, const std::vector<Value>& operands,
             ir::Encoding of_projection, const Tuning& tuning) {
  AttentionInputs in{operands[0], operands[1], operands[2], op.scale};
  const Size queries = shape[1];
  const Size keys = in.key.size(2);
  // At every length but 1, so that a row's result does not depend on the plan that serves it.
  if (may_round(of_projection, tuning.target) && queries != 1 && in.key.dtype() == DType::Float32)
    in.factors = tuning.target.dots_pairs ? Factors::Pairs : Factors::Rounded;
  in.key = factor(in, in.key, 1, /*once=*/true);
  if (AttentionBlocks::are_worthwhile(queries)) in.key = AttentionBlocks::lay_out_keys(in.key);
  if (operands.size() > 3) in.bias = operands[3];
  if (op.causal) in.horizon = broadcast_to(unsqueeze(key_positions(in.query, queries), 1), {shape[0], queries, 1});

  const bool has_parts = op.causal && queries.is_constant();
  const Size part = has_parts ? max(ceil_div(queries, kCausalLengths), kShortestCausalPart) : queries;
  std::vector<Value> parts;
  for (Size first = 0; first != queries;) {
    const Size count = min(part, queries - first);
    parts.push_back(attend_part(in, first, count, has_parts ? min(first + count, keys) : keys));
    first += count;
  }
  return concat(parts, 1);
}

Value AttentionBlocks::lay_out_keys(Value keys) {
  // An odd number of cache lines from row to row spreads a tile's rows over the cache's sets.
  const std::int64_t line = ir::kCacheLineBytes / size_of(keys.dtype());
  const Size stride = round_up(keys.size(2) + line, 2 * line) - line;
  const ir::Placement layout{keys.shape(), {keys.size(1) * stride, stride, 1}, 0};
  // The room after the last row lets a tile read whole vectors.
  const Size count = keys.size(0) * keys.size(1) * stride + 8 * line;
  return view(make(ir::Assemble{{layout}}, {count}, {keys}), layout);
}

AttentionBlocks::AttentionBlocks(ir::Graph& graph, Size batch, Size queries)
    : graph_(graph),
      batch_(batch),
      queries_(queries),
      blocks_(count_blocks(queries)),
      rows_(ceil_div(queries, blocks_)),
      strip_(graph, tasks()) {}

Value AttentionBlocks::by_query(Value x, Size columns) const {
  const Sizes shape{tasks(), rows_, columns};
  if (blocks_ * rows_ == queries_ || x.node().is<ir::Constant>()) return view(x, ir::Placement::row_major(shape));
  const Sizes split{batch_, blocks_, rows_, columns};
  const Value query = broadcast_to(iota(graph_, {blocks_, rows_, 1}), split);
  ir::Gather op{{split, {queries_ * columns, 0, 0, 1}, 0}, {{columns, queries_}}};
  return reshape(make(std::move(op), split, {x, query}), shape);
}

Value AttentionBlocks::for_each_block(Value x) const {
  return reshape(broadcast_to(unsqueeze(x, 1), {batch_, blocks_, x.size(1), x.size(2)}),
                 {tasks(), x.size(1), x.size(2)});
}

Value AttentionBlocks::join(Value x) const {
  graph_.strip = {};
  return slice(reshape(x, {batch_, blocks_ * rows_, x.size(2)}), 1, 0, queries_);
}

}  // namespace kiln::passes
