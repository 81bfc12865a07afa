#include "compiler/decompose/geometry.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "compiler/decompose/op_table.h"
#include "compiler/decompose/view_rules.h"

namespace kiln::decompose {
namespace {

using ir::Argument;
using ir::Placement;
using ir::Size;
using ir::Sizes;
using ir::ValueId;

std::vector<ValueId> values_in(const std::vector<Argument>& results) {
  std::vector<ValueId> ids;
  for (const Argument& result : results) for_each_value(result, [&](ValueId id) { ids.push_back(id); });
  return ids;
}

void fix_all(const Sizes& sizes) {
  for (const Size size : sizes) static_cast<void>(size.fixed());
}

/// Assumes that the two stay equal, or that the same one stays the larger.
void assume_order_of(Size a, Size b) { static_cast<void>(agree(a, b) || a < b || a > b); }

/// Dense in the observed order of dimensions. One that was expanded stays so. One that was cut out of a larger tensor
/// `keeps_gaps` as they were.
Placement laid_out_as(const ir::Layout& observed, const Sizes& sizes, bool keeps_gaps = false) {
  Placement result{sizes, Sizes(sizes.size(), 0), 0};
  const ir::Dims order = Placement::of(observed).dimension_order();
  Size stride = 1;
  for (const auto d : std::views::reverse(order)) {
    if (observed.strides[d] == 0) continue;
    if (keeps_gaps && observed.sizes[d] > 1 && stride.example() < observed.strides[d] && stride < observed.strides[d])
      stride = observed.strides[d];
    result.strides[d] = stride;
    if (sizes[d] != 0) stride *= sizes[d];
  }
  return result;
}

/// Such a stride moves nothing, but callers can see it. Eager's is 1, or follows from another dimension's.
void match_strides_of_ones(Placement& placement, const ir::Layout& observed) {
  Sizes candidates{count_of(placement.sizes)};
  for (std::size_t d = 0; d < placement.sizes.size(); ++d) {
    if (placement.sizes[d] != 1)
      candidates.insert(candidates.end(), {placement.strides[d], placement.strides[d] * placement.sizes[d]});
  }
  for (std::size_t d = 0; d < placement.sizes.size(); ++d) {
    if (placement.sizes[d] != 1 || placement.strides[d].example() == observed.strides[d]) continue;
    const auto match = std::ranges::find(candidates, observed.strides[d], &Size::example);
    placement.strides[d] = match == candidates.end() ? observed.strides[d] : *match;
  }
}

bool was_observed(const Placement& placement, const ir::Layout& observed) {
  for (std::size_t d = 0; d < placement.sizes.size(); ++d) {
    if (observed.sizes[d] != 1 && placement.strides[d].example() != observed.strides[d]) return false;
  }
  return count_of(placement.sizes) == 0 || placement.offset.example() == observed.offset;
}

class Generalizer {
 public:
  Generalizer(ir::Recording& recording, const ir::Trace& symbolic, const ir::Symbols& symbols)
      : recording_(recording), symbolic_(symbolic), symbols_(symbols), geometry_(observed_geometry(recording)) {
    geometry_.symbols = &symbols;
    for (const ir::Capture& capture : recording.trace.captures) placed_.insert(storage_of(capture.value));
  }

  Geometry run() {
    ir::Trace& trace = recording_.trace;
    require(trace.inputs.size() == symbolic_.inputs.size());
    for (std::size_t i = 0; i < trace.inputs.size(); ++i)
      place_first(trace.inputs[i], sizes_of(symbolic_.inputs[i], trace.inputs[i]));
    auto general = symbolic_.nodes.begin();
    for (std::size_t i = 0; i < trace.nodes.size(); ++i) {
      const bool is_paired = general != symbolic_.nodes.end() && general->op == trace.nodes[i].op;
      // The recorder notes the sizes of a custom op's results, which its step checks against the formulas instead.
      require(is_paired || trace.nodes[i].op == "aten::size.int");
      if (is_paired) add_node(i, *general++);
    }
    require(general == symbolic_.nodes.end());
    return std::move(geometry_);
  }

 private:
  [[nodiscard]] ir::StorageId storage_of(ValueId id) const { return recording_.values[id].storage; }

  /// Otherwise the recording stands for its own sizes alone.
  void require(bool condition) const {
    if (condition) return;
    ir::NeedsFixedSymbols all;
    all.symbols.resize(symbols_.symbol_count());
    std::iota(all.symbols.begin(), all.symbols.end(), 0);
    throw ir::NeedsFixedSymbols(all);
  }

  void fix_symbols_of(const ir::Expression& expression) const {
    if (expression.kind == ir::Expression::Kind::Symbol) fix_all({symbols_.symbol(expression.value)});
    for (const ir::Expression& operand : expression.operands) fix_symbols_of(operand);
  }

  [[nodiscard]] Sizes sizes_of(ValueId symbolic, ValueId recorded) const {
    const ir::Shape& observed = recording_.values[recorded].layout.sizes;
    const std::vector<ir::Expression>& expressions = symbolic_.sizes.at(symbolic);
    require(expressions.size() == observed.size());
    Sizes sizes;
    for (std::size_t d = 0; d < observed.size(); ++d) {
      const std::optional<Size> size = symbols_.size_of(expressions[d]);
      if (!size) fix_symbols_of(expressions[d]);
      sizes.push_back(size.value_or(observed[d]));
      require(sizes[d].example() == observed[d]);
      if (sizes[d] < 1) fix_all({sizes[d]});
    }
    return sizes;
  }

  /// Puts the expressions of `general` that vary in place of what they came to, and adds them to `varying`.
  void restore_expressions(Argument& recorded, const Argument& general, Sizes& varying) const {
    if (const auto* expression = std::get_if<ir::Expression>(&general.value)) {
      const std::optional<Size> size = symbols_.size_of(*expression);
      if (!size) fix_symbols_of(*expression);
      if (!size || size->is_constant()) return;
      recorded = general;
      varying.push_back(*size);
    } else if (const auto* items = std::get_if<Argument::List>(&general.value)) {
      auto* list = std::get_if<Argument::List>(&recorded.value);
      require(list != nullptr && list->size() == items->size());
      for (std::size_t i = 0; i < items->size(); ++i) restore_expressions((*list)[i], (*items)[i], varying);
    }
  }

  void add_node(std::size_t index, const ir::TraceNode& general) {
    ir::TraceNode& node = recording_.trace.nodes[index];
    std::vector<ValueId> results = values_in(node.results);
    const std::vector<ValueId> general_results = values_in(general.results);
    require(node.results.size() == general.results.size() && results.size() == general_results.size());

    Sizes varying;
    for (const ir::NamedArgument& argument : general.arguments) {
      const auto recorded = std::ranges::find(node.arguments, argument.name, &ir::NamedArgument::name);
      require(recorded != node.arguments.end());
      restore_expressions(recorded->value, argument.value, varying);
    }

    std::vector<Sizes> sizes;
    sizes.reserve(results.size());
    while (results.size() > 1 && place_unseen(general_results[results.size() - 1], results.back())) results.pop_back();
    for (std::size_t i = 0; i < results.size(); ++i) sizes.push_back(sizes_of(general_results[i], results[i]));
    const auto views = results.empty() ? std::nullopt : views_by_rule(node, results, sizes);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (views) {
        place(results[i], {sizes[i], (*views)[i].strides, (*views)[i].offset});
        if (given_argument(node, "memory_format") != nullptr) keep_it_a_view(results[i]);
      } else if (!placed_.contains(storage_of(results[i]))) {
        place_first(results[i], sizes[i]);
        if (copies_only_if_needed(table_name(node.op))) keep_it_a_copy(node, results[i]);
      } else {
        place_without_rule(index, results[i], sizes[i], varying);
      }
    }
  }

  [[nodiscard]] std::optional<std::vector<Placement>> views_by_rule(const ir::TraceNode& node,
                                                                    const std::vector<ValueId>& results,
                                                                    const std::vector<Sizes>& sizes) const {
    const auto* base = node.arguments.empty() ? nullptr : std::get_if<ir::ValueRef>(&node.arguments[0].value.value);
    const auto is_view = [&](ValueId id) {
      return storage_of(id) == storage_of(base->id) && recording_.values[id].dtype == recording_.values[base->id].dtype;
    };
    if (base == nullptr || !std::ranges::all_of(results, is_view)) return std::nullopt;
    const auto integers = [&](std::string_view name) {
      const Argument* given = given_argument(node, name);
      require(given == nullptr || !std::holds_alternative<ir::ValueRef>(given->value));
      return given == nullptr ? Sizes() : sizes_in(*given, &symbols_).value_or(Sizes());
    };
    auto views = place_views({table_name(node.op), geometry_.values[base->id], sizes, integers});
    const auto has_sizes = [](const Placement& view, const Sizes& wanted) { return agree(view.sizes, wanted); };
    return views && std::ranges::equal(*views, sizes, has_sizes) ? views : std::nullopt;
  }

  /// An op that writes an argument returns it as it is. Of any other view, only the observed layout is known.
  void place_without_rule(std::size_t index, ValueId id, const Sizes& sizes, const Sizes& varying) {
    for (const ValueId target : recording_.nodes[index].writes) {
      if (storage_of(target) == storage_of(id) && recording_.values[target].layout == recording_.values[id].layout &&
          agree(geometry_.values[target].sizes, sizes)) {
        return place(id, geometry_.values[target]);
      }
    }
    fix_all(sizes);
    fix_all(varying);
    fix_all({geometry_.storage_bytes[storage_of(id)]});
    const auto fix_base = [&](ValueId argument) {
      if (storage_of(argument) != storage_of(id)) return;
      const Placement& base = geometry_.values[argument];
      for (const Sizes& numbers : {base.sizes, base.strides, Sizes{base.offset}}) fix_all(numbers);
    };
    for (const ir::NamedArgument& argument : recording_.trace.nodes[index].arguments)
      for_each_value(argument.value, fix_base);
  }

  /// It returned its argument because that was dense, which a slice may be at one size alone.
  void keep_it_a_view(ValueId id) const {
    const Placement& view = geometry_.values[id];
    const Placement dense = laid_out_as(recording_.values[id].layout, view.sizes);
    for (std::size_t d = 0; d < view.sizes.size(); ++d) {
      if (view.sizes[d] != 1) assume_order_of(view.strides[d], dense.strides[d]);
    }
  }

  /// Eager might give a view instead where a size is 1 or a gap closes, which a write or the caller could tell.
  void keep_it_a_copy(const ir::TraceNode& node, ValueId copy) const {
    const ValueId source = std::get<ir::ValueRef>(node.arguments.at(0).value.value).id;
    const bool is_callers = recording_.storages[storage_of(source)].anchor >= 0;
    if (!is_callers && !written_.contains(storage_of(source)) && !written_.contains(storage_of(copy))) return;
    if (recording_.values[source].dtype != recording_.values[copy].dtype) return;
    const Placement& layout = geometry_.values[source];
    for (const Size size : layout.sizes) {
      if (size < 2) fix_all({size});
    }
    Size reach = 1;
    for (const std::int64_t d : layout.dimension_order() | std::views::reverse) {
      if (layout.sizes[d] == 1) continue;
      assume_order_of(layout.strides[d], reach);
      reach = layout.strides[d] * layout.sizes[d];
    }
  }

  /// Places a further result, if nothing sees it. Those that `embedding_bag` keeps for its backward pass lie in larger
  /// storages, and differ from their formulas by a constant. Only an ATen step makes them, and it checks their sizes.
  bool place_unseen(ValueId symbolic, ValueId id) {
    const ir::ObservedValue& observed = recording_.values[id];
    const std::vector<ir::Expression>& expressions = symbolic_.sizes.at(symbolic);
    if (mentions_[observed.storage] > 0 || expressions.size() != observed.layout.sizes.size()) return false;
    Sizes sizes = ir::as_sizes(observed.layout.sizes);
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      const Size formula = symbols_.size_of(expressions[d]).value_or(0);
      if (sizes[d] != 0) sizes[d] += formula - formula.example();
    }
    const Placement placement = laid_out_as(observed.layout, sizes);
    if (!was_observed(placement, observed.layout) || !placed_.insert(observed.storage).second) return false;
    geometry_.storage_bytes[observed.storage] = placement.end() * size_of(observed.dtype);
    place(id, placement);
    return true;
  }

  /// Places the tensor that a storage came with.
  void place_first(ValueId id, const Sizes& sizes) {
    const ir::ObservedValue& observed = recording_.values[id];
    if (!placed_.insert(observed.storage).second && geometry_.values[id].sizes == sizes) return;
    if (std::ranges::all_of(sizes, &Size::is_constant)) return;
    const Placement placement = laid_out_as(observed.layout, sizes, recording_.storages[observed.storage].anchor >= 0);
    const Size bytes = placement.end() * size_of(observed.dtype);
    if (bytes.example() != recording_.storages[observed.storage].bytes) fix_all(sizes);
    geometry_.storage_bytes[observed.storage] = bytes;
    place(id, placement);
  }

  void place(ValueId id, Placement placement) {
    const ir::ObservedValue& observed = recording_.values[id];
    require(was_observed(placement, observed.layout));
    match_strides_of_ones(placement, observed.layout);
    require(placement.begin() >= 0 &&
            placement.end() * size_of(observed.dtype) <= geometry_.storage_bytes[observed.storage]);
    geometry_.values[id] = std::move(placement);
  }

  ir::Recording& recording_;
  const ir::Trace& symbolic_;
  const ir::Symbols& symbols_;
  Geometry geometry_;
  std::set<ir::StorageId> placed_;
  std::set<ir::StorageId> written_ = written_storages(recording_);
  std::vector<int> mentions_ = count_mentions(recording_);
};

}  // namespace

std::set<ir::StorageId> written_storages(const ir::Recording& recording) {
  std::set<ir::StorageId> written;
  for (const ir::ObservedNode& node : recording.nodes) {
    for (const ValueId id : node.writes) written.insert(recording.values[id].storage);
  }
  return written;
}

std::set<ir::StorageId> held_storages(const ir::Recording& recording) {
  const std::set<ir::StorageId> written = written_storages(recording);
  std::set<ir::StorageId> held;
  const auto hold = [&](ValueId id) {
    const ir::StorageId storage = recording.values[id].storage;
    if (recording.storages[storage].anchor >= 0 && !written.contains(storage)) held.insert(storage);
  };
  for (const ir::TraceNode& node : std::span(recording.trace.nodes).subspan(recording.backward.value().node)) {
    if (node.op == "aten::empty_like") continue;
    for (const ir::NamedArgument& argument : node.arguments) for_each_value(argument.value, hold);
  }
  return held;
}

std::vector<int> count_mentions(const ir::Recording& recording) {
  std::vector<int> mentions(recording.storages.size());
  const auto mention = [&](ValueId id) { ++mentions[recording.values[id].storage]; };
  std::ranges::for_each(recording.trace.outputs, mention);
  for (const ir::TraceNode& node : recording.trace.nodes) {
    for (const ir::NamedArgument& argument : node.arguments) for_each_value(argument.value, mention);
  }
  return mentions;
}

Geometry observed_geometry(const ir::Recording& recording) {
  Geometry geometry;
  for (const ir::ObservedValue& value : recording.values) geometry.values.push_back(Placement::of(value.layout));
  for (const ir::ObservedStorage& storage : recording.storages) geometry.storage_bytes.emplace_back(storage.bytes);
  return geometry;
}

Geometry generalize(ir::Recording& recording, const ir::Trace& symbolic, const ir::Symbols& symbols) {
  return Generalizer(recording, symbolic, symbols).run();
}

const Argument* given_argument(const ir::TraceNode& node, std::string_view name) {
  const auto named = std::ranges::find(node.arguments, name, &ir::NamedArgument::name);
  const bool is_given = named != node.arguments.end() && !std::holds_alternative<std::monostate>(named->value.value);
  return is_given ? &named->value : nullptr;
}

std::optional<Sizes> sizes_in(const Argument& argument, const ir::Symbols* symbols) {
  const auto* list = std::get_if<Argument::List>(&argument.value);
  Sizes sizes;
  for (const Argument& item : list != nullptr ? std::span(*list) : std::span(&argument, 1)) {
    std::optional<Size> size;
    if (const auto* number = std::get_if<std::int64_t>(&item.value)) size = *number;
    if (const auto* expression = std::get_if<ir::Expression>(&item.value)) size = symbols->size_of(*expression);
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

}  // namespace kiln::decompose
