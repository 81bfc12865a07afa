#include <algorithm>
#include <map>
#include <utility>

#include "compiler/ir/attention_blocks.h"
#include "compiler/ir/value.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

using ir::NodeId;
using ir::Value;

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

  /// Some rows of the last node, computed from those rows alone. `renamed` leads from `graph` to `result`.
  Value rows(const ir::Graph& graph, ir::Graph& result, const std::vector<NodeId>& renamed, std::int64_t first,
             std::int64_t count) const {
    std::map<NodeId, Value> blocks;
    const auto block_of = [&](NodeId id) {
      if (const auto known = blocks.find(id); known != blocks.end()) return known->second;
      const Value whole(result, renamed[id]);
      return slice(reshape(whole, {shape_[0], shape_[1], whole.count() / shape_[0] / shape_[1]}), 1, first, count);
    };
    for (const NodeId id : nodes_) {
      const ir::Node& node = graph[id];
      const ir::Shape shape{shape_[0], count, node.count() / shape_[0] / shape_[1]};
      if (node.is<ir::View>()) {
        blocks.emplace(id, broadcast_to(block_of(node.operands[0]), shape));
        continue;
      }
      ir::Node block{node.op, node.dtype, shape, {}, node.origin};
      for (const NodeId operand : node.operands) {
        const bool is_whole = node.is<ir::MatMul>() && !block.operands.empty();
        block.operands.push_back(is_whole ? renamed[operand] : block_of(operand).id());
      }
      blocks.emplace(id, make(result, std::move(block)));
    }
    return blocks.at(nodes_.back());
  }

 private:
  [[nodiscard]] bool works_by_rows(const ir::Graph& graph, const ir::Node& node) const {
    const std::int64_t rows = shape_[0] * shape_[1];
    const ir::Node& operand = graph[node.operands[0]];
    if (const auto* reduce = node.as<ir::Reduce>()) return reduce->extent == shape_[2] && node.count() == rows;
    const auto* view = node.as<ir::View>();
    if (view == nullptr) return node.is<ir::Pointwise>();
    const bool is_reshape = view->layout.is_row_major() && node.count() == operand.count();
    return is_reshape ||
           (operand.count() == rows && view->layout.coalesced() == ir::Layout{{rows, shape_[2]}, {1, 0}, 0});
  }

  ir::Shape shape_;
  std::vector<NodeId> nodes_;
};

}  // namespace

ir::Graph block_attention(const ir::Graph& graph) {
  const std::vector<bool> foldable = find_foldable(graph);
  std::vector<int> uses(graph.size());
  for (const NodeId output : graph.outputs) ++uses[output];
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++uses[operand];
  }

  std::vector<NodeId> renamed(graph.size());
  const auto replace = [&](ir::Graph& result, ir::Node node, NodeId id) {
    if (!node.is<ir::MatMul>() || foldable[graph[id].operands[1]]) return result.add(std::move(node));
    const NodeId weights = graph[id].operands[0];
    const std::int64_t queries = node.shape[1];
    const std::int64_t block = ir::queries_per_block(queries, graph[weights].bytes() / queries);
    if (block == queries) return result.add(std::move(node));
    const RowChain chain(graph, weights, uses);
    if (chain.empty()) return result.add(std::move(node));

    std::vector<Value> blocks;
    for (std::int64_t first = 0; first < queries; first += block) {
      const Value rows = chain.rows(graph, result, renamed, first, std::min(block, queries - first));
      blocks.push_back(matmul(rows, {result, node.operands[1]}));
    }
    return concat(blocks, 1).id();
  };
  return rewrite(graph, [&](ir::Graph& result, ir::Node node, NodeId id) {
    return renamed[id] = replace(result, std::move(node), id);
  });
}

}  // namespace kiln::passes
