#include "compiler/ir/attention_blocks.h"

#include <utility>

namespace kiln::ir {
namespace {

/// Enough rows to repay reading all the keys and values.
constexpr std::int64_t kQueriesInABlock = 48;

Size count_blocks(Size queries) {
  const Size fewest = ceil_div(queries, kQueriesInABlock);
  return queries.is_constant() && queries % fewest != 0 && queries % (fewest + 1) == 0 ? fewest + 1 : fewest;
}

}  // namespace

Value AttentionBlocks::lay_out_keys(Value keys) {
  // An odd number of cache lines from row to row spreads a tile's rows over the cache's sets.
  const std::int64_t line = 64 / size_of(keys.dtype());
  const Size stride = round_up(keys.size(2) + line, 2 * line) - line;
  const Placement layout{keys.shape(), {keys.size(1) * stride, stride, 1}, 0};
  // The room after the last row lets a tile read whole vectors.
  const Size count = keys.size(0) * keys.size(1) * stride + 8 * line;
  return view(make(keys.graph(), {Assemble{{layout}}, keys.dtype(), {count}, {keys.id()}}), layout);
}

AttentionBlocks::AttentionBlocks(Graph& graph, Size batch, Size queries)
    : graph_(graph),
      batch_(batch),
      queries_(queries),
      blocks_(count_blocks(queries)),
      rows_(ceil_div(queries, blocks_)),
      strip_(graph, tasks()) {}

Value AttentionBlocks::by_query(Value x, Size columns) const {
  const Sizes shape{tasks(), rows_, columns};
  if (blocks_ * rows_ == queries_ || x.node().is<Constant>()) return view(x, Placement::row_major(shape));
  const Sizes split{batch_, blocks_, rows_, columns};
  const Value query = broadcast_to(iota(graph_, {blocks_, rows_, 1}), split);
  Gather op{{split, {queries_ * columns, 0, 0, 1}, 0}, {{columns, queries_}}};
  return reshape(make(graph_, {std::move(op), x.dtype(), split, {x.id(), query.id()}}), shape);
}

Value AttentionBlocks::for_each_block(Value x) const {
  return reshape(broadcast_to(unsqueeze(x, 1), {batch_, blocks_, x.size(1), x.size(2)}),
                 {tasks(), x.size(1), x.size(2)});
}

Value AttentionBlocks::join(Value x) const {
  graph_.strip = {};
  return slice(reshape(x, {batch_, blocks_ * rows_, x.size(2)}), 1, 0, queries_);
}

}  // namespace kiln::ir
