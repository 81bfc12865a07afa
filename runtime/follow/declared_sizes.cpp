#include "runtime/follow/declared_sizes.h"

#include <algorithm>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"

namespace kiln::follow {
namespace {

/// Lays a segment's nodes over those of a declared trace.
class Overlay {
 public:
  Overlay(const ir::Recording& segment, const ir::Trace& declared, std::span<const std::int64_t> symbols)
      : segment_(segment), declared_(declared), symbols_(symbols), trace_(segment.trace) {
    trace_.symbols = declared.symbols;
    for (const ir::ObservedValue& value : segment.values) {
      auto& sizes = trace_.sizes.emplace_back();
      for (const std::int64_t size : value.layout.sizes) sizes.push_back({ir::Expression::Kind::Constant, size});
    }
  }

  ir::Trace run() {
    auto next = declared_.nodes.begin();
    for (ir::TraceNode& node : trace_.nodes) {
      const auto twin =
          std::find_if(next, declared_.nodes.end(), [&](const auto& other) { return is_twin(node, other); });
      if (twin == declared_.nodes.end()) continue;
      for (std::size_t i = 0; i < node.arguments.size(); ++i) adopt(node.arguments[i].value, twin->arguments[i].value);
      for (std::size_t i = 0; i < node.results.size(); ++i) adopt(node.results[i], twin->results[i]);
      next = twin + 1;
    }
    return std::move(trace_);
  }

 private:
  [[nodiscard]] bool has_sizes_of(const ir::Argument& own, const ir::Argument& general) const {
    const auto* value = std::get_if<ir::ValueRef>(&own.value);
    const auto* other = std::get_if<ir::ValueRef>(&general.value);
    return value != nullptr && other != nullptr &&
           ir::specialize(declared_.sizes[other->id], symbols_) == segment_.values[value->id].layout.sizes;
  }

  [[nodiscard]] bool is_twin(const ir::TraceNode& node, const ir::TraceNode& general) const {
    return node.op == general.op && node.arguments.size() == general.arguments.size() &&
           node.results.size() == general.results.size() &&
           (!std::holds_alternative<ir::ValueRef>(node.results[0].value) ||
            has_sizes_of(node.results[0], general.results[0]));
  }

  void adopt(ir::Argument& own, const ir::Argument& general) {
    auto* items = std::get_if<ir::Argument::List>(&own.value);
    const auto* general_items = std::get_if<ir::Argument::List>(&general.value);
    const auto* integer = std::get_if<std::int64_t>(&own.value);
    const auto* expression = std::get_if<ir::Expression>(&general.value);
    if (items != nullptr && general_items != nullptr && items->size() == general_items->size()) {
      for (std::size_t i = 0; i < items->size(); ++i) adopt((*items)[i], (*general_items)[i]);
    } else if (integer != nullptr && expression != nullptr && ir::evaluate(*expression, symbols_) == *integer) {
      own = general;
    } else if (has_sizes_of(own, general)) {
      trace_.sizes[std::get<ir::ValueRef>(own.value).id] = declared_.sizes[std::get<ir::ValueRef>(general.value).id];
    }
  }

  const ir::Recording& segment_;
  const ir::Trace& declared_;
  std::span<const std::int64_t> symbols_;
  ir::Trace trace_;
};

}  // namespace

ir::Trace with_declared_sizes(const ir::Recording& segment, const ir::Trace& declared,
                              std::span<const std::int64_t> symbols) {
  return Overlay(segment, declared, symbols).run();
}

bool is_instance_of(const ir::Recording& segment, const ir::Trace& symbolic, std::span<const ir::ObservedValue> values,
                    std::span<const std::int64_t> symbols) {
  const ir::Trace& trace = segment.trace;
  const auto is_instance = [&](const ir::TraceNode& node, const ir::TraceNode& general) {
    const auto expected = ir::specialize(general, symbols);
    return expected && ir::identical(*expected, node);
  };
  if (trace.inputs != symbolic.inputs || trace.captures != symbolic.captures || trace.outputs != symbolic.outputs ||
      values.size() != segment.values.size() || !std::ranges::equal(trace.nodes, symbolic.nodes, is_instance)) {
    return false;
  }
  for (std::size_t v = 0; v < values.size(); ++v) {
    const ir::ObservedValue& value = segment.values[v];
    if (value.dtype != values[v].dtype || value.storage != values[v].storage ||
        ir::specialize(symbolic.sizes[v], symbols) != value.layout.sizes) {
      return false;
    }
  }
  return std::ranges::all_of(trace.captures, [&](const ir::Capture& capture) {
    return segment.values[capture.value].layout == values[capture.value].layout;
  });
}

}  // namespace kiln::follow
