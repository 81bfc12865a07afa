#include <algorithm>
#include <ranges>

#include "compiler/passes/layers.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

/// Into how many groups to cut the hidden units. A task takes one group from its product through its cell, so a time
/// step has one barrier, and a thread's share of the weights stays in its cache. A large batch shares out better by
/// rows.
Size unit_groups(Value hidden, const Tuning& tuning) {
  constexpr std::int64_t kLargeBatch = 64;
  constexpr std::int64_t kEnoughGroups = 4;
  const std::int64_t lanes = tuning.target.lanes(hidden.dtype());
  const std::int64_t units = hidden.size(1).typical() >= kEnoughGroups * 4 * lanes ? 4 * lanes : 2 * lanes;
  const bool is_small = tuning.batch_varies || hidden.size(0).typical() < kLargeBatch;
  return is_small && hidden.size(1) % units == 0 ? hidden.size(1) / units : 1;
}

Value expand(const ir::TimeStep& op, const Sizes& shape, const std::vector<Value>& operands, const Tuning& tuning) {
  const std::size_t parts = shape[0].fixed();
  const Size batch = shape[1];
  const Size width = shape[2];
  const Size groups = unit_groups(operands[0], tuning);
  const Size units = width / groups;
  // From [rows, gates * width] to [groups, rows, gates * units].
  const auto grouped = [&](Value x) {
    const Size gates = x.size(1) / width;
    return reshape(permute(reshape(x, {x.size(0), gates, groups, units}), {2, 0, 1, 3}),
                   {groups, x.size(0), gates * units});
  };
  std::vector<Value> state(operands.begin(), operands.begin() + parts);
  std::ranges::transform(state, state.begin(), grouped);

  const ir::StripScope strip(state[0].graph(), groups == 1 ? std::nullopt : std::optional(groups));
  const Value hidden = broadcast_to(reshape(transpose(state[0], 0, 1), {batch, width}), {groups, batch, width});
  Value from_hidden = matmul(hidden, grouped(transpose(operands[parts + 1], 0, 1)));
  if (operands.size() > parts + 2) from_hidden = from_hidden + grouped(unsqueeze(operands.back(), 0));
  return reshape(move_dim(op.cell(grouped(operands[parts]), from_hidden, state), 0, 2), shape);
}

}  // namespace

ir::Graph expand_layers(ir::Graph graph, const Tuning& tuning) {
  const auto is_layer = [&](ir::NodeId id) { return graph[id].is<ir::Convolution, ir::Attention, ir::TimeStep>(); };
  if (std::ranges::none_of(std::views::iota(0, graph.size()), is_layer)) return graph;

  ir::Graph expanded = rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const ir::NodeId operand : node.operands) operands.emplace_back(result, operand);
    if (const auto* op = node.as<ir::Convolution>()) return expand(*op, node.shape, operands, tuning).id();
    if (const auto* op = node.as<ir::Attention>()) return expand(*op, node.shape, operands).id();
    if (const auto* op = node.as<ir::TimeStep>()) return expand(*op, node.shape, operands, tuning).id();
    // A layer may have become a view. Views of it then merge with that, and what needs it in memory gets a copy.
    if (const auto* op = node.as<ir::View>()) return view(operands[0], op->layout).id();
    const std::size_t in_memory = node.is<ir::Aten>()                      ? operands.size()
                                  : node.is<ir::Update, ir::Reinterpret>() ? 1
                                                                           : 0;
    for (std::size_t i = 0; i < in_memory; ++i) node.operands[i] = storable(operands[i]).id();
    return result.add(std::move(node));
  });
  for (ir::NodeId& output : expanded.outputs) {
    expanded.origin = expanded[output].origin;
    output = storable(Value(expanded, output)).id();
  }
  return expanded;
}

}  // namespace kiln::passes
