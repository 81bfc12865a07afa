#include "compiler/passes/rewrite.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace kiln::passes {
namespace {

bool has_constant_sizes(const ir::Node& node) {
  const auto* view = node.as<ir::View>();
  const auto* scatter = node.as<ir::Scatter>();
  const auto* assemble = node.as<ir::Assemble>();
  const auto is_fixed = [](const ir::Gather::Axis& axis) {
    return axis.stride.is_constant() && axis.extent.is_constant();
  };
  return std::ranges::all_of(node.shape, &ir::Size::is_constant) && (view == nullptr || view->layout.is_constant()) &&
         (scatter == nullptr || (scatter->layout.is_constant() && std::ranges::all_of(scatter->axes, is_fixed))) &&
         (assemble == nullptr || std::ranges::all_of(assemble->pieces, &ir::Placement::is_constant));
}

}  // namespace

ir::Graph rewrite(const ir::Graph& graph, const Rewrite& replace) {
  ir::Graph result = graph.successor();
  std::vector<ir::NodeId> renamed(graph.size(), -1);
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    ir::Node node = graph[id];
    for (ir::NodeId& operand : node.operands) operand = renamed[operand];
    result.origin = node.origin;
    result.strip = node.strip;
    renamed[id] = replace(result, std::move(node), id);
  }
  result.strip = {};
  for (const ir::NodeId output : graph.outputs) result.outputs.push_back(renamed[output]);
  return result;
}

ir::NodeId add_over_views(ir::Graph& graph, ir::Node node) {
  if (const auto* op = node.as<ir::View>()) return view({graph, node.operands[0]}, op->layout).id();
  const std::size_t in_memory = node.is<ir::Aten, ir::Handover>()                               ? node.operands.size()
                                : node.is<ir::Scatter, ir::Update, ir::Reinterpret, ir::Turn>() ? 1
                                                                                                : 0;
  for (std::size_t i = 0; i < in_memory; ++i) node.operands[i] = storable(ir::Value(graph, node.operands[i])).id();
  return graph.add(std::move(node));
}

void store_outputs(ir::Graph& graph) {
  for (ir::NodeId& output : graph.outputs) {
    graph.origin = graph[output].origin;
    output = storable(ir::Value(graph, output)).id();
  }
}

ir::Value with_views_of(ir::Value x, ir::Value base, std::int64_t unit) {
  if (!x.node().is<ir::View>()) return base;
  ir::Placement layout = x.layout();
  if (unit > 1) {
    layout = layout.coalesced();
    layout.sizes.back() /= unit;
    layout.offset /= unit;
    for (std::size_t d = 0; d + 1 < layout.strides.size(); ++d) layout.strides[d] /= unit;
  }
  return view(with_views_of({x.graph(), x.node().operands[0]}, base, unit), layout);
}

std::vector<ir::Encoding> find_encodings(const ir::Graph& graph) {
  using enum ir::Encoding;
  const std::vector<bool> foldable = find_foldable(graph);
  std::vector<ir::Encoding> encodings(graph.size(), None);
  std::vector<bool> reads_weights(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (!foldable[id]) continue;
    std::optional<ir::Encoding> finest;
    for (const ir::NodeId operand : node.operands) {
      if (reads_weights[operand]) finest = std::min(finest.value_or(Int4), encodings[operand]);
    }
    if (finest && is_lossless(*finest) && !node.is<ir::View>()) finest = None;
    if (const auto* source = node.as<ir::Source>()) finest = source->encoding;
    if (const auto* decoded = node.as<ir::Decoded>()) finest = decoded->format.encoding;
    // A model that asks for float32 does not want its other factor rounded.
    if (node.is_cast() && graph[node.operands[0]].dtype == ir::DType::BFloat16)
      finest = std::max(finest.value_or(None), node.computes(ir::ScalarOp::LooseCast) ? BFloat16 : LosslessBFloat16);
    reads_weights[id] = finest.has_value();
    encodings[id] = finest.value_or(None);
  }
  return encodings;
}

std::vector<bool> find_foldable(const ir::Graph& graph) {
  const std::vector<ir::NodeId> conditions = find_conditions(graph);
  std::vector<bool> foldable(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (const auto* source = node.as<ir::Source>()) {
      foldable[id] = source->foldable;
    } else {
      const bool impure = node.is<ir::Guard, ir::Handover, ir::Update, ir::Carried>() ||
                          (node.is<ir::Aten>() && !node.as<ir::Aten>()->pure);
      foldable[id] = !impure && node.strip.number == 0 && conditions[id] < 0 && has_constant_sizes(node) &&
                     std::ranges::all_of(node.operands, [&](ir::NodeId operand) { return foldable[operand]; });
    }
  }
  return foldable;
}

}  // namespace kiln::passes
