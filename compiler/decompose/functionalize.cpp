#include "compiler/decompose/functionalize.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>

#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

using ir::Value;
using ir::ValueId;

/// Ops that may return a view and take further tensors, of which they look at the sizes and dtypes alone. Any other
/// such op, like `narrow` from a tensor, could be placing its view by their values.
constexpr auto kViewsByMetadata =
    std::to_array<std::string_view>({"view_as", "expand_as", "reshape_as", "type_as", "to", "broadcast_tensors",
                                     "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"});

ir::Sizes without_ones(ir::Sizes shape) {
  std::erase(shape, ir::Size(1));
  return shape;
}

class Functionalizer {
 public:
  Functionalizer(const ir::Recording& recording, const Geometry& geometry, ir::DType default_dtype,
                 const std::vector<ir::Encoding>& encodings)
      : recording_(recording),
        geometry_(geometry),
        default_dtype_(default_dtype),
        written_(written_storages(recording)),
        storages_(result_.graph, recording, geometry, unwritten_weights(), by_storage(encodings)) {}

  Functional run() {
    for (index_ = 0; index_ < std::ssize(recording_.nodes); ++index_) {
      if (is_at_backward_start()) hand_over();
      result_.graph.origin = index_;
      arguments_.clear();
      results_.clear();
      for (const auto& argument : node().arguments)
        for_each_value(argument.value, [&](ValueId id) { arguments_.push_back(id); });
      for (const auto& result : node().results) for_each_value(result, [&](ValueId id) { results_.push_back(id); });
      result_.generated.push_back(only_makes_views() || decompose());
      if (!result_.generated.back()) add_aten_node();
    }

    const std::span<const ValueId> outputs = recording_.trace.outputs;
    result_.graph.outputs = recording_.backward ? add_outputs(outputs.subspan(recording_.backward->output), {})
                                                : add_outputs(outputs, written_);
    return std::move(result_);
  }

 private:
  std::vector<ir::NodeId> add_outputs(std::span<const ValueId> values, const std::set<ir::StorageId>& written) {
    std::set<ir::StorageId> outputs;
    for (const ValueId output : values) {
      if (!is_callers(storage_of(output))) outputs.insert(storage_of(output));
    }
    for (const ir::StorageId storage : written) {
      if (is_callers(storage)) outputs.insert(storage);
    }
    std::vector<ir::NodeId> contents;
    for (const ir::StorageId storage : outputs) {
      result_.output_storages.push_back(storage);
      contents.push_back(in_memory(storage).id());
    }
    return contents;
  }

  [[nodiscard]] bool is_at_backward_start() const {
    return recording_.backward && std::cmp_equal(recording_.backward->node, index_);
  }

  void hand_over() {
    const std::set<ir::StorageId> held = held_storages(recording_);
    const auto outputs = std::span(recording_.trace.outputs).first(recording_.backward->output);
    result_.graph.add({ir::Handover{{held.begin(), held.end()}}, ir::DType::Bool, {}, add_outputs(outputs, written_)});
  }

  [[nodiscard]] const ir::TraceNode& node() const { return recording_.trace.nodes[index_]; }
  [[nodiscard]] const ir::ObservedNode& observed() const { return recording_.nodes[index_]; }
  [[nodiscard]] ir::StorageId storage_of(ValueId id) const { return recording_.values[id].storage; }
  [[nodiscard]] bool is_callers(ir::StorageId id) const { return recording_.storages[id].anchor >= 0; }

  /// By storage: whether it holds a capture that is no input and that the trace only reads.
  [[nodiscard]] std::vector<bool> unwritten_weights() const {
    std::vector<bool> foldable(recording_.storages.size());
    for (const ir::Capture& capture : recording_.trace.captures)
      foldable[storage_of(capture.value)] = !recording_.trains;
    for (const ValueId input : recording_.trace.inputs) foldable[storage_of(input)] = false;
    for (const ir::StorageId id : written_) foldable[id] = false;
    return foldable;
  }

  [[nodiscard]] std::vector<ir::Encoding> by_storage(const std::vector<ir::Encoding>& of_captures) const {
    std::vector<ir::Encoding> encodings(recording_.storages.size(), ir::Encoding::None);
    for (std::size_t i = 0; i < of_captures.size(); ++i)
      encodings[storage_of(recording_.trace.captures[i].value)] = of_captures[i];
    return encodings;
  }

  [[nodiscard]] Value in_memory(ir::StorageId id) const { return storable(storages_.contents(id)); }

  [[nodiscard]] bool returns_only_tensors() const {
    return std::ranges::all_of(node().results, [](const ir::Argument& result) {
      const auto is_tensor = [](const ir::Argument& item) { return std::holds_alternative<ir::ValueRef>(item.value); };
      const auto* list = std::get_if<ir::Argument::List>(&result.value);
      return list != nullptr ? std::ranges::all_of(*list, is_tensor) : is_tensor(result);
    });
  }

  [[nodiscard]] bool only_makes_views() const {
    const std::string_view name = table_name(node().op);
    return !name.empty() && !results_.empty() && returns_only_tensors() && observed().writes.empty() &&
           !observed().random &&
           (arguments_.size() == 1 || std::ranges::find(kViewsByMetadata, name) != kViewsByMetadata.end()) &&
           std::ranges::all_of(results_, [&](ValueId id) { return storages_.exists(storage_of(id)); });
  }

  [[nodiscard]] bool is_empty(ValueId id) const { return count_of(geometry_.values[id].sizes) == 0; }

  void define_empty_results() {
    for (const ValueId id : results_) {
      if (!is_empty(id) || storages_.exists(storage_of(id))) continue;
      const ir::Sizes bytes = storages_.flat_shape(storage_of(id), ir::DType::UInt8);
      storages_.set_contents(storage_of(id), constant(result_.graph, 0.0, ir::DType::UInt8, bytes));
    }
  }

  /// Whether all that the op writes are running statistics, each in memory of its own.
  [[nodiscard]] bool writes_only_statistics() const {
    const auto is_statistic = [&](const ir::NamedArgument& argument) {
      const auto* ref = std::get_if<ir::ValueRef>(&argument.value.value);
      const auto shares_it = [&](ValueId id) { return storage_of(id) == storage_of(ref->id); };
      return ref != nullptr && argument.name.starts_with("running_") &&
             std::ranges::count(observed().writes, ref->id) && std::ranges::count_if(arguments_, shares_it) == 1;
    };
    return std::ranges::count_if(node().arguments, is_statistic) == std::ssize(observed().writes);
  }

  /// The op's results, less any further ones at their end that are empty or that nothing sees.
  [[nodiscard]] std::span<const ValueId> needed_results() const {
    std::span<const ValueId> needed = results_;
    const auto is_unseen = [&](ir::StorageId id) { return storages_.mentions(id) == 0 && !storages_.exists(id); };
    while (needed.size() > 1 && (is_unseen(storage_of(needed.back())) || is_empty(needed.back())))
      needed = needed.first(needed.size() - 1);
    return needed;
  }

  /// Wholly, or row by row as the gates of a recurrent cell do.
  static bool lies_before(const ir::Placement& a, const ir::Placement& b) {
    if (generally_at_most(a.end(), b.offset)) return true;
    return a.sizes.size() == 2 && a.sizes == b.sizes && a.strides == b.strides && a.strides[1] == 1 &&
           generally_at_most(a.offset + a.sizes[1], b.offset) &&
           generally_at_most(b.offset + b.sizes[1], a.offset + a.strides[0]);
  }

  /// Whether the op makes new tensors, or updates its first argument elementwise from what no write can disturb.
  [[nodiscard]] bool has_plain_effects() const {
    if (observed().random || !std::ranges::all_of(needed_results(), [&](ValueId id) { return storages_.is_plain(id); }))
      return false;
    if (std::ranges::any_of(results_, [&](ValueId id) { return geometry_.values[id].may_overlap_itself(); }))
      return false;
    if (writes_only_statistics()) {
      return std::ranges::none_of(results_, [&](ValueId id) { return storages_.exists(storage_of(id)); });
    }
    if (observed().writes.size() != 1 || results_.size() != 1 ||
        node().arguments.front().value != ir::Argument{ir::ValueRef{observed().writes[0]}}) {
      return false;
    }
    const ir::ObservedValue& target = recording_.values[results_[0]];
    const bool has_out = std::ranges::find(node().arguments, "out", &ir::NamedArgument::name) != node().arguments.end();
    return !has_out && storage_of(observed().writes[0]) == target.storage &&
           std::ranges::all_of(arguments_, [&](ValueId id) {
             const ir::ObservedValue& other = recording_.values[id];
             if (other.storage != target.storage) return true;
             const ir::Placement& read = geometry_.values[id];
             const ir::Placement& written = geometry_.values[results_[0]];
             return other.dtype == target.dtype &&
                    (read == written || lies_before(read, written) || lies_before(written, read));
           });
  }

  /// The recorder follows such an op with guards on its sizes.
  [[nodiscard]] bool sizes_depend_on_values() const {
    return index_ + 1 < std::ssize(recording_.nodes) && !results_.empty() &&
           recording_.trace.nodes[index_ + 1].op == "aten::size.int";
  }

  /// Whether the op gives no elements, whatever values it is given. An index or a mask could change that, or be wrong.
  [[nodiscard]] bool gives_nothing() const {
    const auto is_inert = [&](ValueId id) { return is_empty(id) || is_float(widened(recording_.values[id].dtype)); };
    return !results_.empty() && !observed().random && observed().writes.empty() &&
           std::ranges::all_of(results_, [&](ValueId id) { return is_empty(id); }) &&
           std::ranges::all_of(arguments_, is_inert);
  }

  bool decompose() {
    if (absorbed_ == index_) {
      storages_.write(results_.front(), storages_.read(arguments_.front()));
      return true;
    }
    const Decomposition* decomposition = sizes_depend_on_values() ? nullptr : find_decomposition(node().op);
    if (decomposition != nullptr && gives_nothing()) {
      define_empty_results();
      return true;
    }
    if (decomposition == nullptr || !has_plain_effects()) return false;
    for (const ValueId id : observed().writes) {
      if (is_callers(storage_of(id))) storages_.copy_out_parts_of(storage_of(id));
    }
    OpCall call(result_.graph, storages_, recording_, index_, default_dtype_);
    std::vector<Value> values;
    try {
      values = (*decomposition)(call).values;
      const std::size_t needed = needed_results().size();
      support_only(needed <= values.size() && values.size() <= results_.size());
      support_only(!writes_only_statistics() || call.statistics().size() == observed().writes.size());
      values.erase(values.begin() + static_cast<std::ptrdiff_t>(needed), values.end());
      for (std::size_t i = 0; i < values.size(); ++i) {
        const ir::Sizes& expected = geometry_.values[results_[i]].sizes;
        support_only(agree(without_ones(values[i].shape()), without_ones(expected)));
        values[i] = call.convert(reshape(values[i], expected), recording_.values[results_[i]].dtype);
      }
    } catch (const Unsupported&) {
      return false;
    }
    absorbed_ = call.absorbed();
    for (const ir::Node& guard : call.guards()) result_.graph.add(guard);
    if (const std::optional<Value> contents = call.replaced_storage()) {
      storages_.set_contents(storage_of(results_.front()), *contents);
      return true;
    }
    for (std::size_t i = 0; i < values.size(); ++i) storages_.write(results_[i], values[i]);
    for (const auto& [id, value] : call.statistics()) storages_.write(id, value);
    define_empty_results();
    return true;
  }

  [[nodiscard]] bool is_same_at_all_sizes() const {
    const auto is_fixed = [&](const ir::NamedArgument& argument) {
      const auto sizes = sizes_in(argument.value, geometry_.symbols);
      return !sizes || std::ranges::all_of(*sizes, &ir::Size::is_constant);
    };
    const auto lies_still = [&](ValueId id) { return geometry_.values[id].is_constant(); };
    return std::ranges::all_of(node().arguments, is_fixed) && std::ranges::all_of(arguments_, lies_still) &&
           std::ranges::all_of(results_, lies_still);
  }

  void add_aten_node() {
    // The recording lacks the workspace that ATen's own kernels would pass on.
    if (table_name(node().op) == "mkldnn_rnn_layer_backward")
      throw std::runtime_error("this form of LSTM has no generated backward pass");
    std::set<ir::StorageId> written;
    for (const ValueId id : observed().writes) written.insert(storage_of(id));
    const bool pure = !table_name(node().op).empty() && written.empty() && !observed().random && !results_.empty() &&
                      returns_only_tensors() && is_same_at_all_sizes();

    ir::Graph& graph = result_.graph;
    ir::Aten op{index_, {}, pure};
    std::vector<ir::NodeId> operands;
    for (const ValueId id : arguments_) {
      const ir::StorageId storage = storage_of(id);
      if (std::ranges::find(op.storages, storage) != op.storages.end()) continue;
      Value operand = in_memory(storage);
      if (written.contains(storage)) operand = make(ir::Update{}, operand.shape(), {operand});
      op.storages.push_back(storage);
      operands.push_back(operand.id());
    }
    const ir::NodeId aten = graph.add({std::move(op), ir::DType::Bool, {}, std::move(operands)});

    const auto define = [&](ValueId id) {
      const ir::StorageId storage = storage_of(id);
      const ir::DType given = recording_.values[id].dtype;
      const ir::DType dtype = geometry_.storage_bytes[storage] % size_of(given) == 0 ? given : ir::DType::UInt8;
      storages_.set_contents(
          storage, make(graph, {ir::AtenResult{storage}, dtype, storages_.flat_shape(storage, dtype), {aten}}));
    };
    std::ranges::for_each(observed().writes, define);
    for (const ValueId id : results_) {
      if (!storages_.exists(storage_of(id))) define(id);
    }
  }

  const ir::Recording& recording_;
  const Geometry& geometry_;
  ir::DType default_dtype_;
  Functional result_;
  std::set<ir::StorageId> written_;
  Storages storages_;
  /// A node whose work the one before it has done.
  std::optional<std::int32_t> absorbed_;
  /// The node at hand, and its tensors.
  std::int32_t index_ = 0;
  std::vector<ValueId> arguments_;
  std::vector<ValueId> results_;
};

}  // namespace

Functional functionalize(const ir::Recording& recording, const Geometry& geometry, ir::DType default_dtype,
                         const std::vector<ir::Encoding>& encodings) {
  return Functionalizer(recording, geometry, default_dtype, encodings).run();
}

}  // namespace kiln::decompose
