#include "compiler/lower/draft.h"

#include <algorithm>
#include <map>
#include <span>
#include <tuple>

#include "compiler/ir/internal_error.h"

namespace kiln::lower {
namespace {

using Kind = Instr::Kind;

constexpr std::size_t kMaxInstrs = 1500;
/// Stands for the store among the owners of loops, which are otherwise reductions.
constexpr ir::NodeId kStore = -1;

/// The extents into which each owner's range has been split.
using Splits = std::map<ir::NodeId, ir::Sizes>;

/// One try at a draft. It is void once it has split a loop or grown too large.
class DraftAttempt {
 public:
  enum class Outcome : std::uint8_t { Done, SplitALoop, TooLarge };

  DraftAttempt(const ir::Graph& graph, const std::unordered_set<ir::NodeId>& inlined, Splits& splits, bool repairs)
      : graph_(graph), inlined_(inlined), splits_(splits), repairs_(repairs) {}

  Outcome run(ir::NodeId value, const ir::Placement& destination) {
    const Affine position = open_nest(graph_[value].count());
    kernel().destination = locate(destination, position);
    kernel().value = element(value, position);
    return outcome_;
  }

  Outcome run(const ir::Node& node, const ir::Scatter& scatter) {
    const Affine position = open_nest(graph_[node.operands[1]].count());
    const Affine unmoved = locate(scatter.layout, position);
    const auto is_counter = [&](const Affine::Term& term) { return kernel().body[term.instr].kind == Kind::Counter; };
    const LoopSet apart = std::ranges::all_of(unmoved.terms, is_counter) ? kernel().loops_of(unmoved) : 0;
    if (!scatter.axes.empty()) kernel().ordered = kernel().loops_of(position) & ~apart;
    kernel().destination = moved_by_indices(unmoved, node, scatter.axes, position);
    kernel().value = element(node.operands[1], position);
    kernel().combine = scatter.combine;
    kernel().journal.position = position;
    return outcome_;
  }

  Outcome run(const ir::Node& node, const ir::Prefix& prefix) {
    const Affine position = kernel().destination = open_nest(node.count());
    ir::Placement along{node.shape, ir::Sizes(node.shape.size(), 0), 0};
    along.strides[prefix.dim] = 1;
    kernel().ordered = kernel().loops_of(locate(along, position));

    const auto cast = [&](InstrId x, ir::DType dtype) {
      return kernel().body[x].dtype == dtype ? x : add({.kind = Kind::Scalar, .dtype = dtype, .operands = {x}});
    };
    const ir::DType wide = is_float(node.dtype) ? ir::DType::Float64 : node.dtype;
    const InstrId term = element(node.operands[0], position);
    if (is_void()) return outcome_;
    const InstrId running = add({.kind = Kind::Running,
                                 .dtype = wide,
                                 .op = prefix.op,
                                 .operands = {cast(term, wide)},
                                 .loops = kernel().loops_of(position)});
    kernel().value = cast(running, node.dtype);
    return outcome_;
  }

  Draft take() { return std::move(draft_); }

 private:
  Kernel& kernel() { return draft_.kernel; }
  [[nodiscard]] bool is_void() const { return outcome_ != Outcome::Done; }

  InstrId add(Instr instr) {
    instr.loops |= kernel().loops_of(instr.index);
    for (const InstrId operand : instr.operands) instr.loops |= kernel().body[operand].loops;
    instr.loops &= ~instr.own_loops();
    kernel().body.push_back(std::move(instr));
    if (kernel().body.size() > kMaxInstrs && !is_void()) outcome_ = Outcome::TooLarge;
    return static_cast<InstrId>(kernel().body.size() - 1);
  }

  /// Opens the loops that count to `count` for `owner`, and returns that count.
  Affine open_loops(ir::NodeId owner, Size count, std::vector<LoopId>& opened) {
    const ir::Sizes extents = splits_.try_emplace(owner, count != 1 ? ir::Sizes{count} : ir::Sizes{}).first->second;
    if (std::ssize(kernel().loops) + std::ssize(extents) > kMaxLoops) {
      if (!is_void()) outcome_ = Outcome::TooLarge;
      return {};
    }
    const ir::Sizes strides = ir::strides_in_order(extents);
    Affine position;
    for (std::size_t i = 0; i < extents.size(); ++i) {
      const auto loop = static_cast<LoopId>(kernel().loops.size());
      kernel().loops.push_back({extents[i]});
      owners_.emplace_back(owner, i);
      opened.push_back(loop);
      const InstrId counter =
          add({.kind = Kind::Counter, .number = loop, .extent = extents[i], .loops = loop_bit(loop)});
      position.terms.push_back({counter, strides[i]});
    }
    return position;
  }

  Affine open_nest(Size count) {
    std::vector<LoopId> loops;
    Affine position = open_loops(kStore, count, loops);
    for (const LoopId loop : loops) kernel().nest.push_back({loop, kernel().loops[loop].extent, 1});
    return position;
  }

  /// Splits a loop of `index` that runs across a multiple of `divisor`, where one splits evenly there.
  bool split_a_loop(const Affine& index, Size divisor) {
    for (const auto& term : index.terms) {
      const Instr& counter = kernel().body[term.instr];
      const auto [inner, gap] = split(divisor, abs(term.coefficient));
      if (counter.kind != Kind::Counter || gap != 0 || inner == 1 || counter.extent == inner) continue;
      const auto [outer, rest] = split(counter.extent, inner);
      if (rest != 0 || kernel().loops[counter.number].is_ragged) continue;
      const auto [owner, place] = owners_[counter.number];
      ir::Sizes& extents = splits_.at(owner);
      extents[place] = outer;
      extents.insert(extents.begin() + static_cast<std::ptrdiff_t>(place) + 1, inner);
      outcome_ = Outcome::SplitALoop;
      return true;
    }
    return false;
  }

  Affine division_term(Kind kind, const Affine& index, Size divisor, Size extent) {
    const auto [entry, is_new] = divisions_.try_emplace({kind, index, Affine{divisor, {}}});
    if (is_new) entry->second = add({.kind = kind, .index = index, .divisor = divisor, .extent = extent});
    return {0, {{entry->second, 1}}};
  }

  /// The quotient and remainder of `index`, without a division at run time where its range allows.
  std::pair<Affine, Affine> divide(const Affine& index, Size divisor) {
    Affine quotient;
    Affine rest{index.constant, {}};
    for (const auto& [instr, coefficient] : index.terms) {
      const auto [whole, left] = split(coefficient, divisor);
      if (whole != 0) quotient.terms.push_back({instr, whole});
      if (left != 0) rest.terms.push_back({instr, left});
    }
    const Size lowest = kernel().lowest(rest);
    const auto [whole, left] = split(lowest, divisor);
    const bool is_rest = generally_at_most(0, left) && generally_at_most(left, divisor - 1);
    quotient.constant = is_rest ? whole : lowest / divisor;
    rest.constant -= quotient.constant * divisor;
    const Size highest = kernel().highest(rest);
    if (generally_at_most(highest, divisor - 1) || is_void() || split_a_loop(rest, divisor)) return {quotient, rest};
    quotient.add(division_term(Kind::Quotient, rest, divisor, highest / divisor + 1), 1);
    return {quotient, division_term(Kind::Remainder, rest, divisor, divisor)};
  }

  /// Where `layout` puts the element at `position`.
  Affine locate(const ir::Placement& layout, Affine position) {
    const ir::Placement simple = layout.coalesced();
    Affine result{simple.offset, {}};
    for (std::size_t d = simple.sizes.size(); d-- > 1;) {
      auto [outer, index] = divide(position, simple.sizes[d]);
      result.add(index, simple.strides[d]);
      position = std::move(outer);
    }
    if (!simple.sizes.empty()) result.add(position, simple.strides[0]);
    return result;
  }

  InstrId element(ir::NodeId id, Affine position) {
    while (const auto* view = graph_[id].as<ir::View>()) {
      position = locate(view->layout, position);
      id = graph_[id].operands[0];
    }
    if (is_void()) return 0;
    if (graph_[id].is<ir::Repair>() && inlined_.contains(id))
      return element(graph_[id].operands[repairs_ ? 1 : 0], std::move(position));
    if (graph_[id].is<ir::Constant>()) position = {};
    if (const auto known = elements_.find({id, position}); known != elements_.end()) return known->second;
    const InstrId instr = add(compute(id, position));
    if (inlined_.contains(id)) draft_.sites.emplace_back(id, instr);
    return elements_[{id, std::move(position)}] = instr;
  }

  Instr compute(ir::NodeId id, const Affine& position) {
    const ir::Node& node = graph_[id];
    if (const auto* op = node.as<ir::Constant>())
      return {.kind = Kind::Constant, .dtype = node.dtype, .value = op->value};
    if (node.is<ir::Iota>()) return {.kind = Kind::Index, .index = position};
    if (!inlined_.contains(id))
      return {.kind = Kind::Load, .dtype = node.dtype, .index = position, .number = parameter(id)};

    Instr instr{.kind = Kind::Scalar, .dtype = node.dtype};
    if (const auto* op = node.as<ir::Pointwise>()) {
      instr.op = op->op;
      for (const ir::NodeId operand : node.operands) instr.operands.push_back(element(operand, position));
    } else if (const auto* reduce = node.as<ir::Reduce>()) {
      instr.kind = Kind::Reduce;
      instr.op = reduce->op;
      instr.number = reduce->tile_width;
      Affine inner = open_loops(id, reduce->extent, instr.over);
      inner.add(position, reduce->extent);
      instr.operands = {element(node.operands[0], inner)};
    } else if (const auto* ragged = node.as<ir::RaggedReduce>()) {
      instr.kind = Kind::Reduce;
      instr.op = ragged->op;
      instr.operands = ragged_operands(id, position, instr.over);
    } else if (node.is<ir::Stack>()) {
      const auto [which, within] = divide(position, node.count() / node.shape[0]);
      instr.kind = Kind::Pick;
      instr.index = which;
      for (const ir::NodeId operand : node.operands) instr.operands.push_back(element(operand, within));
    } else {
      ir::check(node.is<ir::Gather>(), "a node that has no loop form was fused");
      const auto& gather = *node.as<ir::Gather>();
      const Affine source = moved_by_indices(locate(gather.layout, position), node, gather.axes, position);
      instr.operands = {element(node.operands[0], source)};
    }
    return instr;
  }

  InstrId clamped(ir::NodeId index, const Affine& position, Size extent) {
    return add({.kind = Kind::Clamp, .extent = extent, .operands = {element(index, position)}});
  }

  /// The indices are the node's last operands.
  Affine moved_by_indices(Affine place, const ir::Node& node, std::span<const ir::Gather::Axis> axes,
                          const Affine& position) {
    const auto indices = std::span(node.operands).last(axes.size());
    for (std::size_t i = 0; i < axes.size(); ++i) {
      if (axes[i].extent != 1) place.add({0, {{clamped(indices[i], position, axes[i].extent), 1}}}, axes[i].stride);
    }
    return place;
  }

  /// Opens the node's loop, and returns what it combines, where it begins and where it ends.
  std::vector<InstrId> ragged_operands(ir::NodeId id, const Affine& position, std::vector<LoopId>& opened) {
    const ir::Node& node = graph_[id];
    const Size items = graph_[node.operands[0]].shape[0];
    const InstrId begin = clamped(node.operands[1], position, items + 1);
    const InstrId end = clamped(node.operands[2], position, items + 1);
    // Even for one item, as a run may be empty.
    splits_[id] = {items};
    Affine source;
    source.add(open_loops(id, items, opened), node.shape[1]);
    if (is_void()) return {};
    const std::int64_t length = std::max<std::int64_t>(items.typical() / node.shape[0].typical(), 1);
    kernel().loops[opened.front()] = {.extent = length, .is_ragged = true};
    source.add(locate({node.shape, {0, 1}, 0}, position), 1);
    return {element(node.operands[0], source), begin, end};
  }

  std::int64_t parameter(ir::NodeId id) {
    const auto place = std::ranges::find(draft_.inputs, id) - draft_.inputs.begin();
    if (place == std::ssize(draft_.inputs)) draft_.inputs.push_back(id);
    return place + 1;
  }

  const ir::Graph& graph_;
  const std::unordered_set<ir::NodeId>& inlined_;
  Splits& splits_;
  bool repairs_;
  Draft draft_;
  Outcome outcome_ = Outcome::Done;
  /// For each loop, its owner and its place among that owner's extents.
  std::vector<std::pair<ir::NodeId, std::size_t>> owners_;
  std::map<std::pair<ir::NodeId, Affine>, InstrId> elements_;
  std::map<std::tuple<Kind, Affine, Affine>, InstrId> divisions_;
};

/// Tries until no loop needs splitting. `operands` are those of `DraftAttempt::run`.
std::optional<Draft> settle_draft(const ir::Graph& graph, const std::unordered_set<ir::NodeId>& inlined, Splits& splits,
                                  bool repairs, const auto&... operands) {
  for (;;) {
    DraftAttempt attempt(graph, inlined, splits, repairs);
    const DraftAttempt::Outcome outcome = attempt.run(operands...);
    if (outcome == DraftAttempt::Outcome::TooLarge) return std::nullopt;
    if (outcome == DraftAttempt::Outcome::Done) return attempt.take();
  }
}

Splits nest_of(ir::Sizes extents) {
  std::erase(extents, Size(1));
  return {{kStore, std::move(extents)}};
}

}  // namespace

std::optional<Draft> draft_kernel(const ir::Graph& graph, ir::NodeId value, const ir::Placement& destination,
                                  const std::unordered_set<ir::NodeId>& inlined, const ir::Strip& strip, bool repairs) {
  Splits splits;
  if (strip.number != 0) splits = nest_of({strip.tasks, split(graph[value].count(), strip.tasks).first});
  std::optional<Draft> draft = settle_draft(graph, inlined, splits, repairs, value, destination);
  if (!draft) return std::nullopt;
  draft->strip = strip;
  for (Size tasks = 1; strip.number != 0 && tasks != strip.tasks;) tasks *= splits[kStore].at(draft->strip_levels++);
  return draft;
}

// No loop may run across both a dimension whose turns meet and one whose turns do not.
std::optional<Draft> draft_ordered_kernel(const ir::Graph& graph, ir::NodeId id,
                                          const std::unordered_set<ir::NodeId>& inlined) {
  const ir::Node& node = graph[id];
  if (const auto* scatter = node.as<ir::Scatter>()) {
    Splits splits = nest_of(scatter->layout.coalesced().sizes);
    return settle_draft(graph, inlined, splits, false, node, *scatter);
  }
  const auto& prefix = std::get<ir::Prefix>(node.op);
  const auto along = node.shape.begin() + prefix.dim;
  Splits splits =
      nest_of({ir::count_of({node.shape.begin(), along}), *along, ir::count_of({along + 1, node.shape.end()})});
  return settle_draft(graph, inlined, splits, false, node, prefix);
}

}  // namespace kiln::lower
