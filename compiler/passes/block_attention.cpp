#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "compiler/passes/attention_blocks.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

using ir::NodeId;

/// No attention has more than a few dozen nodes between its two products.
constexpr NodeId kLongestChain = 256;

/// The nodes from one product of matrices to the left operand of another, where each works row by row.
class RowChain {
 public:
  /// `last` is [batch, rows, columns].
  RowChain(const ir::Graph& graph, NodeId last, const std::vector<int>& uses) : shape_(graph[last].shape) {
    const auto is_scores = [&](NodeId id) { return graph[id].is<ir::MatMul>() && graph[id].shape == shape_; };
    NodeId first = last;
    while (first > std::max(last - kLongestChain, 0) && !is_scores(first)) --first;
    if (!is_scores(first)) return;

    std::map<NodeId, int> uses_within{{first, 0}};
    for (NodeId id = first + 1; id <= last; ++id) {
      const auto is_within = [&](NodeId operand) { return uses_within.contains(operand); };
      if (std::ranges::none_of(graph[id].operands, is_within)) continue;
      if (!works_by_rows(graph, graph[id])) return;
      for (const NodeId operand : graph[id].operands) {
        if (is_within(operand)) ++uses_within[operand];
      }
      uses_within[id] = 0;
    }
    if (!uses_within.contains(last)) return;
    // Whatever else uses the scores or the weights needs them whole.
    ++uses_within[last];
    if (std::ranges::any_of(uses_within, [&](const auto& entry) { return entry.second != uses[entry.first]; })) return;
    for (const auto& entry : uses_within) nodes_.push_back(entry.first);
  }

  [[nodiscard]] bool empty() const { return nodes_.empty(); }

  /// The last node in blocks, each computed from its own queries alone. `renamed` leads from `graph` to `keys`'s graph,
  /// and `keys` stands for the first product's right operand.
  Value in_blocks(const ir::Graph& graph, const std::vector<NodeId>& renamed, const AttentionBlocks& blocks,
                  Value keys) const {
    std::map<NodeId, Value> blocked;
    const auto columns_of = [&](NodeId id) { return graph[id].count() / (shape_[0] * shape_[1]); };
    const auto block_of = [&](NodeId id) {
      const auto known = blocked.find(id);
      return known != blocked.end() ? known->second : blocks.by_query({keys.graph(), renamed[id]}, columns_of(id));
    };
    for (const NodeId id : nodes_) {
      const ir::Node& node = graph[id];
      const ir::Sizes shape{blocks.tasks(), blocks.rows(), columns_of(id)};
      if (node.is<ir::View>()) {
        blocked.emplace(id, broadcast_to(block_of(node.operands[0]), shape));
        continue;
      }
      ir::Node block{node.op, node.dtype, shape, {}, node.origin};
      for (const NodeId operand : node.operands) {
        const bool is_keys = node.is<ir::MatMul>() && !block.operands.empty();
        block.operands.push_back((is_keys ? blocks.for_each_block(keys) : block_of(operand)).id());
      }
      blocked.emplace(id, make(keys.graph(), std::move(block)));
    }
    return blocked.at(nodes_.back());
  }

  [[nodiscard]] NodeId first() const { return nodes_.front(); }

 private:
  [[nodiscard]] bool works_by_rows(const ir::Graph& graph, const ir::Node& node) const {
    const ir::Size rows = shape_[0] * shape_[1];
    const ir::Node& operand = graph[node.operands[0]];
    if (const auto* reduce = node.as<ir::Reduce>()) return reduce->extent == shape_[2] && node.count() == rows;
    const auto* view = node.as<ir::View>();
    if (view == nullptr) return node.is<ir::Pointwise>();
    const bool is_reshape = view->layout.is_row_major() && node.count() == operand.count();
    return is_reshape ||
           (operand.count() == rows && view->layout.coalesced() == ir::Placement{{rows, shape_[2]}, {1, 0}, 0});
  }

  ir::Sizes shape_;
  std::vector<NodeId> nodes_;
};

}  // namespace

ir::Graph block_attention(ir::Graph graph) {
  const std::vector<bool> foldable = find_foldable(graph);
  const auto is_by_weight = [&](NodeId product) {
    const NodeId right = graph.under_views(graph[product].operands[1]);
    // A weight that trains is an input like any other.
    return foldable[right] || (graph[right].is<ir::Source>() && graph[product].shape[0] == 1);
  };
  const auto may_end_attention = [&](NodeId id) {
    const ir::Node& node = graph[id];
    return node.is<ir::MatMul>() && node.strip.number == 0 && !is_by_weight(id) &&
           AttentionBlocks::are_worthwhile(node.shape[1]);
  };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), may_end_attention)) return graph;

  std::vector<int> uses(graph.size());
  for (const NodeId output : graph.outputs) ++uses[output];
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++uses[operand];
  }

  std::vector<NodeId> renamed(graph.size());
  const auto replace = [&](ir::Graph& result, ir::Node node, NodeId id) {
    if (!may_end_attention(id)) return result.add(std::move(node));
    const RowChain chain(graph, graph[id].operands[0], uses);
    if (chain.empty() || is_by_weight(chain.first()) || graph[chain.first()].strip.number != 0 ||
        graph[graph[id].operands[1]].shape[0] != node.shape[0] ||
        graph[graph[chain.first()].operands[1]].shape[0] != node.shape[0]) {
      return result.add(std::move(node));
    }

    const Value keys = AttentionBlocks::lay_out_keys({result, renamed[graph[chain.first()].operands[1]]});
    const AttentionBlocks blocks(result, node.shape[0], node.shape[1]);
    const Value weights = chain.in_blocks(graph, renamed, blocks, keys);
    return storable(blocks.join(matmul(weights, blocks.for_each_block({result, node.operands[1]})))).id();
  };
  return eliminate_dead_code(rewrite(graph, [&](ir::Graph& result, ir::Node node, NodeId id) {
    return renamed[id] = replace(result, std::move(node), id);
  }));
}

}  // namespace kiln::passes
