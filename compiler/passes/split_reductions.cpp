#include <algorithm>
#include <ranges>
#include <utility>

#include "compiler/ir/value.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

constexpr std::int64_t kEnoughResults = 8;
constexpr std::int64_t kShortestPart = 8192;
constexpr std::int64_t kMostParts = 64;

constexpr std::int64_t kElementsInABlockOfRows = 16384;

/// Whether the results lie side by side in the operand, as the channels do for a batch norm or a bias's gradient. Each
/// task would then walk all through the memory, for a narrow band of it.
bool sums_rows(const ir::Graph& graph, const ir::Node& node) {
  const auto* view = graph[node.operands[0]].as<ir::View>();
  const ir::Placement layout = view != nullptr ? view->layout.coalesced() : ir::Placement();
  return layout.sizes.size() == 2 && layout.strides[0] == 1 && layout.sizes[0] == node.count();
}

/// The parts follow from the sizes alone, so the result is the same at every thread count.
std::int64_t part_count(const ir::Graph& graph, const ir::Node& node) {
  const auto* reduce = node.as<ir::Reduce>();
  if (reduce == nullptr || node.is_contraction() || node.strip.number != 0) return 1;
  if (!graph[node.operands[0]].count().is_constant()) return 1;
  const std::int64_t extent = reduce->extent.fixed();
  if (node.count() >= kEnoughResults) {
    constexpr std::int64_t kFewestRows = 32;
    if (!sums_rows(graph, node)) return 1;
    std::int64_t parts =
        std::min({kMostParts, extent * node.count().fixed() / kElementsInABlockOfRows, extent / kFewestRows});
    while (parts > 1 && extent % parts != 0) --parts;
    return parts;
  }

  // A part must be a whole number of rows of the operand, or a whole fraction of one, for its indices to stay affine.
  const ir::Sizes rows = ir::strides_in_order(graph[node.operands[0]].shape);
  for (std::int64_t parts = std::min(kMostParts, extent / kShortestPart); parts > 1; --parts) {
    const ir::Size part = extent / parts;
    const auto fits = [&](ir::Size row) { return part % row == 0 || row % part == 0; };
    if (extent % parts == 0 && std::ranges::all_of(rows, fits)) return parts;
  }
  return 1;
}

}  // namespace

ir::Graph split_reductions(ir::Graph graph) {
  const auto is_long = [&](ir::NodeId id) { return part_count(graph, graph[id]) > 1; };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), is_long)) return graph;
  return rewrite(graph, [](ir::Graph& result, ir::Node node, ir::NodeId) {
    const std::int64_t parts = part_count(result, node);
    if (parts > 1) {
      auto& reduce = std::get<ir::Reduce>(node.op);
      const ir::Value all(result, node.operands[0]);
      const ir::Reduce first{reduce.op, reduce.extent / parts};
      const ir::Value by_part = transpose(reshape(all, {node.count(), parts, first.extent}), 0, 1);
      node.operands = {(node.count() < kEnoughResults
                            ? stored(make(first, {node.count(), parts}, {all}))
                            : transpose(stored(make(first, {parts, node.count()}, {by_part})), 0, 1))
                           .id()};
      reduce.extent = parts;
    }
    return result.add(std::move(node));
  });
}

}  // namespace kiln::passes
