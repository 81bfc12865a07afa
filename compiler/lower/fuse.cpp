#include "compiler/lower/fuse.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <unordered_set>
#include <utility>

#include "compiler/ir/internal_error.h"
#include "compiler/lower/epilogue.h"
#include "compiler/lower/schedule.h"
#include "compiler/lower/strips.h"

namespace kiln::lower {
namespace {

using ir::NodeId;
using Group = std::unordered_set<NodeId>;

/// Bounds a kernel's size, and with it the depth to which drafting and code generation recurse.
constexpr std::size_t kLargestGroup = 256;
/// What storing a value and loading it again costs for each element, in `ScalarOpTraits::cost`'s units.
constexpr double kStoreInCache = 14;
constexpr double kStoreInMemory = 32;
constexpr double kCostOfAStep = 1000;
/// A kernel longer than this must have tasks to share.
constexpr double kCyclesWorthSharing = 50'000;
constexpr std::int64_t kFewestTasks = 8;
/// Pointwise work past this is faster in vectors and through memory than one element at a time.
constexpr int kCostWorthLanes = 6;

bool is_reduction(const ir::Node& node) { return node.is<ir::Reduce, ir::RaggedReduce>(); }

bool is_computed(const ir::Node& node) {
  return is_reduction(node) || node.is<ir::Pointwise, ir::Gather, ir::Stack, ir::Repair>();
}

class Fuser {
 public:
  Fuser(const ir::Graph& graph, const ir::Target& target)
      : graph_(graph),
        target_(target),
        uses_(graph.size()),
        in_tile_(find_tile_nodes(graph)),
        conditions_(find_conditions(graph)) {
    fusion_.stored.resize(graph.size());
    fusion_.kernels.resize(graph.size());
  }

  Fusion run() {
    store_what_must_be();
    store_epilogues();
    // A kernel only ever stores earlier nodes, so each is decided by the time that it is reached.
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (fusion_.stored[id]) add_kernels(id);
    }
    return std::move(fusion_);
  }

 private:
  void store(NodeId id) { fusion_.stored[graph_.under_views(id)] = true; }

  void store_what_must_be() {
    for (const NodeId output : graph_.outputs) store(output);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const ir::Node& node = graph_[id];
      ir::check(!node.is<ir::MatMul>(), "a matmul was not packed");
      if (node.is<ir::View>()) continue;
      for (const NodeId operand : node.operands) {
        const NodeId base = graph_.under_views(operand);
        ++uses_[base];
        // A stack's epilogue may be outside its strip, and is then drawn in.
        if (graph_[base].strip.number != 0 && graph_[base].strip != node.strip && !graph_[base].is<ir::Stack>())
          store(base);
      }
      if (!is_computed(node) && !node.is<ir::Constant, ir::Iota>()) store(id);
      if (node.is<ir::Aten, ir::Guard, ir::Handover, ir::Reinterpret, ir::Turn, ir::Scan>())
        std::ranges::for_each(node.operands, [&](NodeId x) { store(x); });
      if (node.is<ir::Repair>()) {
        store(node.operands[1]);
        store(node.operands[2]);
      }
      if (node.is<ir::Scatter, ir::Update>() && !graph_[node.operands[0]].is<ir::Constant>()) {
        store(node.operands[0]);
        overwriters_.try_emplace(graph_.under_views(node.operands[0]), id);
      }
      for (const NodeId factor : node.operands) {
        if (in_tile_[id] && !in_tile_[factor] && is_computed(graph_[graph_.under_views(factor)])) store(factor);
      }
    }
  }

  void store_epilogues() {
    epilogue_ends_ = find_epilogues(graph_, fusion_.stored);
    // A contraction whose result is only a piece of something writes straight into that.
    std::vector<bool> is_piece(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!graph_[id].is<ir::Assemble>()) continue;
      for (const NodeId piece : graph_[id].operands) {
        const NodeId base = graph_.under_views(piece);
        is_piece[base] = graph_[base].count() == graph_[piece].count();
      }
    }
    for (const NodeId end : epilogue_ends_) {
      if (end >= 0 && (!is_piece[end] || uses_[end] > 1)) store(end);
    }
  }

  void add_kernels(NodeId id) {
    const ir::Node& node = graph_[id];
    if (node.count() == 0) return;
    if (const auto* assemble = node.as<ir::Assemble>()) {
      for (std::size_t i = 0; i < node.operands.size(); ++i) {
        if (!is_fill(graph_[node.operands[i]], assemble->pieces[i]))
          add_kernel(id, node.operands[i], assemble->pieces[i]);
      }
    } else if (node.is<ir::Scatter, ir::Prefix>()) {
      add_ordered_kernel(id, std::span(node.operands).subspan(node.is<ir::Scatter>() ? 1 : 0));
    } else if (node.is<ir::Carried>()) {
      add_kernel(id, node.operands[0], ir::Placement::row_major(node.shape));
    } else if (is_computed(node) || node.is<ir::Constant, ir::Iota>()) {
      add_kernel(id, id, ir::Placement::row_major(node.shape));
    }
  }

  void add_kernel(NodeId owner, NodeId value, const ir::Placement& destination) {
    if (graph_[value].count() < 1) return;
    for (;;) {
      const Group group = gather_group(owner, {&value, 1});
      std::set<NodeId> repairs;
      std::ranges::copy_if(group, std::inserter(repairs, repairs.end()),
                           [&](NodeId id) { return graph_[id].is<ir::Repair>(); });
      std::optional<Draft> mending;
      if (repairs.size() == 1) mending = draft_repair(*repairs.begin(), value, destination, group);
      if (!repairs.empty() && !mending) {
        store(*repairs.begin());
        continue;
      }
      std::optional<Draft> draft = draft_in_strip(owner, value, destination, group);
      if (!draft) draft = draft_kernel(graph_, value, destination, group, {});
      NodeId cut = draft ? late_read(*draft, owner) : smallest_middle_node(group, owner);
      if (draft && cut < 0) cut = schedule_or_cut(*draft, owner);
      if (cut >= 0) {
        store(cut);
      } else if (draft) {
        accept(owner, std::move(*draft));
        if (mending) accept(owner, std::move(*mending));
        return;
      }
    }
  }

  /// For a node whose loops are its own, and which computes `operands` in them.
  void add_ordered_kernel(NodeId owner, std::span<const NodeId> operands) {
    if (graph_[operands.front()].count() < 1) return;
    for (;;) {
      const Group group = gather_group(owner, operands);
      NodeId cut = -1;
      for (const NodeId id : group) {
        if (graph_[id].is<ir::Repair>() || anchors_epilogue(graph_[id])) cut = std::max(cut, id);
      }
      std::optional<Draft> draft = cut < 0 ? draft_ordered_kernel(graph_, owner, group) : std::nullopt;
      if (cut < 0) cut = draft ? late_read(*draft, owner) : smallest_middle_node(group, owner);
      if (draft && cut < 0) cut = schedule_or_cut(*draft, owner);
      if (draft && cut < 0) cut = costly_without_lanes(*draft);
      if (draft && cut < 0) return accept(owner, std::move(*draft));
      store(cut);
    }
  }

  /// A small node that the kernel would compute from an array after that has been overwritten, or -1. Stored in time,
  /// it lets the array be written where it lies.
  [[nodiscard]] NodeId late_read(const Draft& draft, NodeId owner) const {
    for (const NodeId input : draft.inputs) {
      const auto overwriter = overwriters_.find(input);
      if (overwriter == overwriters_.end() || overwriter->second > owner) continue;
      Group readers{input};
      NodeId smallest = input;
      // A site comes after those of its operands.
      for (const auto& [id, instr] : draft.sites) {
        const auto is_reader = [&](NodeId operand) { return readers.contains(graph_.under_views(operand)); };
        if (id > overwriter->second || std::ranges::none_of(graph_[id].operands, is_reader)) continue;
        readers.insert(id);
        if (graph_[id].bytes().typical() <= graph_[smallest].bytes().typical()) smallest = id;
      }
      if (is_small_beside(graph_[smallest], graph_[input])) return smallest;
    }
    return -1;
  }

  /// The last pointwise node of a kernel that has no lanes and much pointwise work, or -1.
  [[nodiscard]] NodeId costly_without_lanes(const Draft& draft) const {
    const Kernel& kernel = draft.kernel;
    if (std::ranges::any_of(kernel.loops, [](const Loop& loop) { return loop.lanes > 1; })) return -1;
    NodeId last = -1;
    int cost = 0;
    for (const auto& [id, instr] : draft.sites) {
      if (!graph_[id].is<ir::Pointwise>() || (kernel.body[instr].loops & kernel.ordered) == 0) continue;
      cost += ir::traits(graph_[id].as<ir::Pointwise>()->op).cost;
      last = std::max(last, id);
    }
    return cost > kCostWorthLanes ? last : -1;
  }

  void accept(NodeId owner, Draft draft) {
    for (const NodeId input : draft.inputs) store(input);
    block_long_sums(draft.kernel);
    fusion_.kernels[owner].push_back(std::move(draft));
  }

  /// The kernel that writes `value` again from the repair's second operand, so that the usual kernel pays nothing for
  /// the choice. Nothing where that takes more than pointwise work.
  [[nodiscard]] std::optional<Draft> draft_repair(NodeId repair, NodeId value, const ir::Placement& destination,
                                                  const Group& group) const {
    const auto is_pointwise = [&](const auto& site) { return graph_[site.first].template is<ir::Pointwise>(); };
    std::optional<Draft> draft = draft_kernel(graph_, value, destination, group, {}, /*repairs=*/true);
    if (!draft || !std::ranges::all_of(draft->sites, is_pointwise)) return std::nullopt;
    draft->condition = graph_.under_reshapes(graph_[repair].operands[2]);
    schedule_loops(draft->kernel, target_);
    return draft;
  }

  /// Nothing unless the kernel computes a node of a strip, and can do so task by task.
  [[nodiscard]] std::optional<Draft> draft_in_strip(NodeId owner, NodeId value, const ir::Placement& destination,
                                                    const Group& group) const {
    ir::Strip strip = graph_[owner].strip;
    for (const NodeId id : group) {
      if (graph_[id].strip.number > strip.number) strip = graph_[id].strip;
    }
    if (strip.number == 0 || split(graph_[value].count(), strip.tasks).second != 0) return std::nullopt;
    std::optional<Draft> draft = draft_kernel(graph_, value, destination, group, strip);
    if (draft && picks_by_task(*draft)) return std::nullopt;
    for (std::size_t i = 0; draft && i < draft->inputs.size(); ++i) {
      if (graph_[draft->inputs[i]].strip == strip && !reads_within_task(*draft, graph_, i)) return std::nullopt;
    }
    return draft;
  }

  /// Whether a node is no dearer to compute in every kernel that uses it than to load.
  [[nodiscard]] bool is_free_to_repeat(const ir::Node& node) const {
    if (!node.is<ir::Pointwise>() || ir::traits(node.as<ir::Pointwise>()->op).cost > 1) return false;
    std::int64_t bytes = 0;
    for (const NodeId operand : node.operands) {
      const NodeId base = graph_.under_views(operand);
      if (graph_[base].is<ir::Constant, ir::Iota>()) continue;
      if (!fusion_.stored[base]) return false;
      bytes += std::min(graph_[base].bytes().typical(), graph_[operand].bytes().typical());
    }
    return bytes <= node.bytes().typical();
  }

  /// The nodes that the kernel for `values` may compute itself: those with no user outside it.
  [[nodiscard]] Group gather_group(NodeId owner, std::span<const NodeId> values) const {
    Group group;
    std::map<NodeId, int, std::greater<>> uses_seen;
    for (const NodeId value : values) ++uses_seen[graph_.under_views(value)];
    for (const auto& [id, seen] : uses_seen) {
      const ir::Node& node = graph_[id];
      // What a reduction sums can be far larger than anything that the model stores, so the limit spares it.
      const bool feeds_reduction = group.contains(id + 1) && graph_[id + 1].is<ir::Reduce>();
      const bool fits = group.size() < kLargestGroup || feeds_reduction;
      const bool joins =
          in_tile_[id] || (!fusion_.stored[id] && fits && (seen == uses_[id] || is_free_to_repeat(node)));
      if (!is_computed(node) || (id != owner && !joins)) continue;
      group.insert(id);
      for (const NodeId operand : node.operands) ++uses_seen[graph_.under_views(operand)];
    }
    return group;
  }

  [[nodiscard]] NodeId smallest_middle_node(const Group& group, NodeId owner) const {
    std::vector<NodeId> nodes(group.begin(), group.end());
    std::erase_if(nodes, [&](NodeId id) { return id == owner || in_tile_[id]; });
    ir::check(!nodes.empty(), "one node is too large for a kernel");
    std::ranges::sort(nodes);
    const auto margin = std::ssize(nodes) / 4;
    return *std::ranges::min_element(nodes.begin() + margin, nodes.end() - margin, {},
                                     [&](NodeId id) { return graph_[id].count().typical(); });
  }

  /// In a strip, the tasks are given, and a schedule sees only the loops within one.
  bool schedule_within_task(Draft& draft, const std::function<bool(const ir::Target&)>& schedule) const {
    if (draft.strip.number == 0) return schedule(target_);
    ir::Target alone = target_;
    alone.threads = 1;
    std::vector<Level>& nest = draft.kernel.nest;
    const std::vector<Level> tasks(nest.begin(), nest.begin() + draft.strip_levels);
    nest.erase(nest.begin(), nest.begin() + draft.strip_levels);
    const bool is_scheduled = schedule(alone);
    nest.insert(nest.begin(), tasks.begin(), tasks.end());
    draft.kernel.task_levels = draft.strip_levels;
    draft.kernel.prefetch.reset();
    return is_scheduled;
  }

  /// Schedules the draft and returns -1, or returns a node that had better be stored.
  NodeId schedule_or_cut(Draft& draft, NodeId owner) const {
    for (const auto& [id, instr] : draft.sites) {
      if (!graph_[id].is<ir::Stack>() || id == owner) continue;
      const auto is_other_anchor = [&](const auto& other) {
        return other.second != instr && anchors_epilogue(graph_[other.first]);
      };
      if (!can_write_out(draft.kernel, instr) || std::ranges::any_of(draft.sites, is_other_anchor)) return id;
    }
    const auto site =
        std::ranges::find_if(draft.sites, [&](const auto& s) { return graph_[s.first].is_contraction(); });
    if (site != draft.sites.end()) {
      const auto [contraction, reduce] = *site;
      for (const auto& [id, instr] : draft.sites) {
        if (is_reduction(graph_[id]) && instr != reduce && !in_tile_[id]) return id == owner ? contraction : id;
      }
      if (graph_[owner].is<ir::Stack>()) return contraction;
      const auto as_tiles = [&, sum = reduce](ir::Target target) {
        target.runs_seldom |= conditions_[owner] >= 0;
        return schedule_tiles(draft.kernel, sum, target);
      };
      if (schedule_within_task(draft, as_tiles)) return costly_repeat(draft, owner);
      const NodeId end = epilogue_ends_[contraction];
      if (end < owner && !fusion_.stored[end]) return end;
      if (contraction != owner) return contraction;
    }
    schedule_within_task(draft, [&](const ir::Target& target) {
      schedule_loops(draft.kernel, target);
      return true;
    });
    const NodeId repeated = costly_repeat(draft, owner);
    return repeated >= 0 ? repeated : serial_reduction(draft, owner);
  }

  /// The last node that the kernel computes so often that storing it would be cheaper, or -1.
  [[nodiscard]] NodeId costly_repeat(const Draft& draft, NodeId owner) const {
    const std::vector<double> evaluations = count_evaluations(draft.kernel);
    std::map<NodeId, double, std::greater<>> repeats;
    for (const auto& [id, instr] : draft.sites)
      repeats[id] += evaluations[instr] / static_cast<double>(graph_[id].count().typical());
    std::erase_if(
        repeats, [&](const auto& entry) { return entry.second <= 1 || entry.first == owner || in_tile_[entry.first]; });

    for (const auto& [id, times] : repeats) {
      double work = 0;
      Group below{id};
      for (auto entry = repeats.find(id); entry != repeats.end(); ++entry) {
        if (!below.contains(entry->first)) continue;
        const ir::Node& node = graph_[entry->first];
        const auto* op = node.as<ir::Pointwise>();
        const std::int64_t elements = (is_reduction(node) ? graph_[node.operands[0]] : node).count().typical();
        work += static_cast<double>(elements) * (op != nullptr ? ir::traits(op->op).cost : 2);
        for (const NodeId operand : node.operands) below.insert(graph_.under_views(operand));
      }
      const double per_element = graph_[id].bytes().typical() > target_.l2_bytes && graph_[id].strip.number == 0
                                     ? kStoreInMemory
                                     : kStoreInCache;
      if ((times - 1) * work > per_element * static_cast<double>(graph_[id].count().typical()) + kCostOfAStep)
        return id;
    }
    return -1;
  }

  /// A reduction whose place in the nest keeps threads from sharing a long kernel, or -1.
  [[nodiscard]] NodeId serial_reduction(const Draft& draft, NodeId owner) const {
    const Kernel& kernel = draft.kernel;
    if (draft.strip.number != 0 || kernel.tasks().typical() >= kFewestTasks ||
        estimate_cycles(kernel, target_) < kCyclesWorthSharing)
      return -1;
    const double stores = kernel.iterations(kernel.loops_of(kernel.destination));
    for (const auto& [id, instr] : draft.sites) {
      if (is_reduction(graph_[id]) && id != owner && !in_tile_[id] &&
          kernel.iterations(kernel.body[instr].loops) < stores)
        return id;
    }
    return -1;
  }

  const ir::Graph& graph_;
  const ir::Target& target_;
  /// How many operands of other nodes each node is, through any views.
  std::vector<int> uses_;
  std::vector<bool> in_tile_;
  std::vector<NodeId> conditions_;
  std::vector<NodeId> epilogue_ends_;
  /// For a node that is copied to be written over, the first node that does so.
  std::map<NodeId, NodeId> overwriters_;
  Fusion fusion_;
};

}  // namespace

bool is_fill(const ir::Node& piece, const ir::Placement& layout) {
  const ir::Placement runs = layout.coalesced();
  return piece.is<ir::Constant>() && !runs.sizes.empty() && runs.sizes.size() <= 3 && runs.strides.back() == 1;
}

Fusion fuse(const ir::Graph& graph, const ir::Target& target) { return Fuser(graph, target).run(); }

}  // namespace kiln::lower
