#include <algorithm>
#include <bit>
#include <cstdlib>
#include <ranges>

#include "compiler/lower/schedule.h"

namespace kiln::lower {
namespace {

using Kind = Instr::Kind;

/// Two vectors at a time keep two chains of dependent instructions in flight.
constexpr std::int64_t kVectorsPerTurn = 2;
/// A ragged loop is short and its end hard to foresee, so one pass takes as much of a row as registers can hold.
constexpr std::int64_t kVectorsPerRaggedTurn = 8;
/// A reduction's loops are written out while that makes at most this many copies of a small body.
constexpr std::int64_t kMostCopies = 9;
constexpr std::size_t kSmallBody = 48;
/// A body past this has chains enough of its own.
constexpr std::size_t kLargeBody = 100;

double op_cost(const Instr& instr) {
  if (instr.kind == Kind::Counter || instr.kind == Kind::Constant || instr.kind == Kind::Pick) return 0;
  if (instr.kind == Kind::Quotient || instr.kind == Kind::Remainder) return 4;
  return instr.kind == Kind::Scalar ? ir::traits(instr.op).cost : 1;
}

/// The narrowest elements would ask for more registers than there are, so no vector has more lanes than a float's.
std::int64_t native_lanes(const Kernel& kernel, const ir::Target& target) {
  const auto is_float32 = [](const Instr& instr) { return instr.dtype == ir::DType::Float32; };
  const auto is_float64 = [](const Instr& instr) { return instr.dtype == ir::DType::Float64; };
  const bool doubles = std::ranges::any_of(kernel.body, is_float64) && std::ranges::none_of(kernel.body, is_float32);
  return target.lanes(doubles ? ir::DType::Float64 : ir::DType::Float32);
}

/// The cost of computing everything that depends on `loop`: with lanes along it, or one element at a time.
double cost_under(const Kernel& kernel, LoopId loop, std::int64_t native) {
  const std::int64_t extent = kernel.loops[loop].extent.typical();
  const double share = static_cast<double>(ir::ceil_div(extent, native)) / static_cast<double>(extent);
  const auto access = [&](const Affine& index, double scattered) {
    if (native == 1) return share;
    const auto stride = kernel.stride(index, loop);
    if (!stride) return scattered;
    const std::int64_t step = *stride;
    if (std::abs(step) <= 1) return share;
    return step > 0 && step <= 4 ? std::min(1.0, share * static_cast<double>(step)) * scattered : scattered;
  };
  double cost = 0;
  for (const Instr& instr : kernel.body) {
    if ((instr.loops & loop_bit(loop)) == 0) continue;
    cost +=
        kernel.iterations(instr.loops) * (instr.kind == Kind::Load ? access(instr.index, 1.5) : op_cost(instr) * share);
  }
  const LoopSet stored = kernel.loops_of(kernel.destination);
  if ((stored & loop_bit(loop)) != 0) cost += kernel.iterations(stored) * access(kernel.destination, 2);
  return cost;
}

double saving(const Kernel& kernel, LoopId loop, std::int64_t native) {
  return cost_under(kernel, loop, 1) - cost_under(kernel, loop, native);
}

bool is_ragged(const Instr& instr) { return instr.kind == Kind::Reduce && instr.operands.size() > 1; }

bool may_have_lanes(const Kernel& kernel, LoopId loop) {
  LoopSet scalar = kernel.ordered;
  for (const Instr& instr : kernel.body) {
    if (is_ragged(instr))
      scalar |= instr.own_loops() | kernel.body[instr.operands[1]].loops | kernel.body[instr.operands[2]].loops;
  }
  // Lanes that lie apart would be loaded and stored one by one on every turn of an ordered loop.
  const bool is_stored_along = (kernel.loops_of(kernel.destination) & loop_bit(loop)) != 0;
  if (kernel.ordered != 0 && is_stored_along && kernel.stride(kernel.destination, loop) != 1) return false;
  return (scalar & loop_bit(loop)) == 0;
}

struct Vectorisation {
  std::vector<LoopId> loops;
  double saving = 0;
};

/// With lanes along the store's loop `outer` (or none, for -1), gives lanes to each reduction that is still scalar.
Vectorisation vectorise_reductions(const Kernel& kernel, LoopId outer, std::int64_t native) {
  Vectorisation result;
  if (outer >= 0) result = {{outer}, saving(kernel, outer, native)};

  struct Candidate {
    LoopId loop;
    double saving;
  };
  std::vector<Candidate> candidates;
  for (const Instr& instr : kernel.body) {
    for (const LoopId loop : instr.over) {
      if (!may_have_lanes(kernel, loop)) continue;
      // Combining the lanes at the end costs a few shuffles for each result.
      candidates.push_back({loop, saving(kernel, loop, native) - 6 * kernel.iterations(instr.loops)});
    }
  }
  std::ranges::stable_sort(candidates, std::greater<>(), &Candidate::saving);

  // No instruction may have lanes along two loops.
  for (const auto& [loop, saved] : candidates) {
    const auto clashes = [&](LoopId chosen) {
      const LoopSet both = loop_bit(chosen) | loop_bit(loop);
      return std::ranges::any_of(
          kernel.body, [&](const Instr& instr) { return ((instr.loops | instr.own_loops()) & both) == both; });
    };
    if (saved <= 0 || std::ranges::any_of(result.loops, clashes)) continue;
    result.loops.push_back(loop);
    result.saving += saved;
  }
  return result;
}

void vectorise(Kernel& kernel, const ir::Target& target) {
  const std::int64_t native = native_lanes(kernel, target);
  Vectorisation best = vectorise_reductions(kernel, -1, native);
  for (const Level& level : kernel.nest) {
    if (kernel.loops[level.loop].unroll > 1 || !may_have_lanes(kernel, level.loop)) continue;
    Vectorisation other = vectorise_reductions(kernel, level.loop, native);
    if (other.saving >= best.saving && other.saving > 0) best = std::move(other);
  }
  for (const LoopId id : best.loops) {
    Loop& loop = kernel.loops[id];
    loop.lanes = loop.extent.typical() > native && kernel.body.size() <= kLargeBody ? native * kVectorsPerTurn : native;
    loop.vector_width = native;
    const auto is_ragged_along = [&](const Instr& instr) {
      return is_ragged(instr) && (instr.loops & loop_bit(id)) != 0;
    };
    if (loop.extent.is_constant() && kernel.body.size() <= kSmallBody &&
        std::ranges::any_of(kernel.body, is_ragged_along))
      loop.lanes = native * std::min(ir::ceil_div(loop.extent.fixed(), native), kVectorsPerRaggedTurn);
  }
}

void write_out_picks(Kernel& kernel) {
  for (const Instr& instr : kernel.body) {
    if (instr.kind != Kind::Pick) continue;
    for (const auto& term : instr.index.terms) {
      Loop& loop = kernel.loops[kernel.body[term.instr].number];
      loop.unroll = loop.extent.fixed();
    }
  }
}

void order_reduction_loops(Kernel& kernel) {
  for (Instr& instr : kernel.body) {
    std::ranges::stable_partition(instr.over, [&](LoopId loop) { return kernel.loops[loop].lanes == 1; });
    const bool nested = std::ranges::any_of(kernel.body, [&](const Instr& other) {
      return other.kind == Kind::Reduce && !instr.over.empty() && (other.loops & loop_bit(instr.over.back())) != 0;
    });
    std::int64_t copies = 1;
    for (auto id = instr.over.rbegin(); id != instr.over.rend() && !nested; ++id) {
      Loop& loop = kernel.loops[*id];
      if (!loop.extent.is_constant() || loop.is_ragged) break;
      copies *= loop.extent.fixed();
      if (loop.lanes > 1 || copies > kMostCopies || kernel.body.size() > kSmallBody) break;
      loop.unroll = loop.extent.fixed();
    }
  }
}

/// Puts the lanes innermost, and then the loops that reductions depend on outermost, so that none is computed twice.
void order_nest(Kernel& kernel) {
  std::ranges::stable_partition(kernel.nest, [&](const Level& level) { return kernel.loops[level.loop].lanes == 1; });
  std::vector<LoopSet> needs;
  for (const Instr& instr : kernel.body) {
    if (instr.kind == Kind::Reduce) needs.push_back(instr.loops);
  }
  const LoopSet stored = kernel.loops_of(kernel.destination);
  std::ranges::stable_sort(needs, std::greater<>(), [&](LoopSet set) { return std::popcount(set & stored); });
  for (const LoopSet set : needs) {
    std::ranges::stable_partition(kernel.nest, [&](const Level& level) { return (set & loop_bit(level.loop)) != 0; });
  }
  std::ranges::stable_partition(kernel.nest, [&](const Level& level) { return kernel.loops[level.loop].unroll == 1; });
}

double total_cost(const Kernel& kernel) {
  const std::vector<double> evaluations = count_evaluations(kernel);
  double cost = 0;
  for (std::size_t i = 0; i < kernel.body.size(); ++i) cost += evaluations[i] * op_cost(kernel.body[i]);
  return cost;
}

/// Moves a short loop innermost where much of the work does not depend on it, as an image's grey value does not on
/// the channel.
void sink_short_loop(Kernel& kernel) {
  for (std::size_t i = 0; i + 1 < kernel.nest.size(); ++i) {
    const Loop& loop = kernel.loops[kernel.nest[i].loop];
    if (loop.extent.typical() > 4 || loop.lanes > 1 || kernel.loops[kernel.nest.back().loop].unroll > 1) continue;
    const std::vector<Level> before = kernel.nest;
    const double cost = total_cost(kernel);
    std::rotate(kernel.nest.begin() + static_cast<std::ptrdiff_t>(i),
                kernel.nest.begin() + static_cast<std::ptrdiff_t>(i) + 1, kernel.nest.end());
    if (total_cost(kernel) < 0.8 * cost) return;
    kernel.nest = before;
  }
}

/// Puts the ordered loops back in the order of their numbers, and innermost where a value runs through them.
void restore_ordered_loops(Kernel& kernel) {
  const auto is_free = [&](const Level& level) { return (kernel.ordered & loop_bit(level.loop)) == 0; };
  if (std::ranges::count(kernel.body, Kind::Running, &Instr::kind) > 0)
    std::ranges::stable_partition(kernel.nest, is_free);
  LoopSet rest = kernel.ordered;
  for (Level& level : kernel.nest) {
    if (is_free(level)) continue;
    level.loop = std::countr_zero(rest);
    rest &= rest - 1;
  }
}

/// Every task reads all the indices, so each index must stand for a good deal of work, and the whole for far more.
void choose_index_tasks(Kernel& kernel, const ir::Target& target) {
  constexpr double kElementsForAnIndex = 32;
  constexpr std::int64_t kElementsInATask = 1 << 19;
  if (kernel.task_levels > 0) return;
  Size elements = 1;
  for (const Level& level : kernel.nest) elements *= kernel.loops[level.loop].extent;
  for (const auto& term : kernel.destination.terms) {
    const Instr& index = kernel.body[term.instr];
    const bool is_per_row = index.kind == Kind::Clamp && index.loops != 0 && (index.loops & ~kernel.ordered) == 0;
    if (!is_per_row || static_cast<double>(elements.typical()) < kElementsForAnIndex * kernel.iterations(index.loops))
      continue;
    const Size count = min(max(elements / kElementsInATask, 1), target.threads);
    if (count != 1) kernel.index_tasks = {term.instr, count};
    return;
  }
}

/// The CPU cannot look past the end of a ragged loop, which it seldom foresees, for the rows that it will gather next.
void prefetch_gathered_rows(Kernel& kernel, const ir::Target& target) {
  constexpr std::int64_t kRowsAhead = 16;
  LoopSet ragged = 0;
  for (const Instr& instr : kernel.body) {
    if (is_ragged(instr)) ragged |= instr.own_loops();
  }
  for (Instr& load : kernel.body) {
    if (load.kind != Kind::Load) continue;
    const auto picks_from_large_table = [&](const Affine::Term& term) {
      const Instr& index = kernel.body[term.instr];
      const std::int64_t bytes = index.extent.typical() * term.coefficient.typical() * size_of(load.dtype);
      return index.kind == Kind::Clamp && (index.loops & ragged) != 0 && bytes > target.l2_bytes;
    };
    if (std::ranges::any_of(load.index.terms, picks_from_large_table)) load.lookahead = kRowsAhead;
  }
}

/// Tasks stop at the level where a reduction is computed, or each would compute it again.
void choose_tasks(Kernel& kernel) {
  for (Level& level : kernel.nest) level.count = kernel.loops[level.loop].tiles();
  const LoopSet stored = kernel.loops_of(kernel.destination);
  LoopSet bound = 0;
  kernel.task_levels = 0;
  for (const Level& level : kernel.nest) {
    const auto is_ready = [&](const Instr& instr) {
      return instr.kind == Kind::Reduce && (instr.loops & stored & ~bound) == 0;
    };
    if (kernel.tasks().smallest() >= kEnoughTasks || std::ranges::any_of(kernel.body, is_ready)) break;
    if ((kernel.ordered & loop_bit(level.loop)) != 0) break;
    // Numbering a long innermost loop together with others would put a division in each of its turns.
    const bool is_innermost = &level == &kernel.nest.back() || kernel.loops[(&level)[1].loop].unroll > 1;
    if (kernel.loops[level.loop].unroll > 1 || (is_innermost && kernel.tasks().smallest() >= kEnoughTasks / 4)) break;
    bound |= loop_bit(level.loop);
    ++kernel.task_levels;
  }
}

}  // namespace

bool can_write_out(const Kernel& kernel, InstrId pick) {
  const Instr& instr = kernel.body[pick];
  const LoopSet loops = kernel.loops_of(instr.index);
  const auto is_counter = [&](const Affine::Term& term) {
    const Instr& counter = kernel.body[term.instr];
    return counter.kind == Kind::Counter && counter.extent.is_constant() && term.coefficient.is_constant();
  };
  return instr.index.constant.is_constant() && std::ranges::all_of(instr.index.terms, is_counter) &&
         (loops & ~kernel.loops_of(kernel.destination)) == 0 &&
         kernel.iterations(loops) <= static_cast<double>(instr.operands.size());
}

void schedule_loops(Kernel& kernel, const ir::Target& target) {
  // Optimising a kernel takes LLVM about as long as this many turns of plain code take to run a dozen times.
  constexpr double kMostColdTurns = 1 << 16;
  kernel.is_cold = target.runs_seldom && kernel.iterations(~LoopSet{0}) <= kMostColdTurns;
  write_out_picks(kernel);
  if (!kernel.is_cold) vectorise(kernel, target);
  order_reduction_loops(kernel);
  order_nest(kernel);
  sink_short_loop(kernel);
  restore_ordered_loops(kernel);
  choose_tasks(kernel);
  choose_index_tasks(kernel, target);
  prefetch_gathered_rows(kernel, target);
}

void block_long_sums(Kernel& kernel) {
  // Up to this many terms in one register, a sum rounds about as MKL's do.
  constexpr std::int64_t kLongestRun = 512;
  for (const Instr& instr : kernel.body) {
    if (instr.kind != Kind::Reduce || instr.op != ir::ScalarOp::Add || !is_float(instr.dtype) || is_ragged(instr))
      continue;
    const Instr& term = kernel.body[instr.operands[0]];
    const bool is_widened = instr.dtype == ir::DType::Float64 && term.kind == Kind::Scalar &&
                            term.op == ir::ScalarOp::Cast && kernel.body[term.operands[0]].dtype == ir::DType::Float32;
    if (is_widened) continue;
    Size run = 1;
    for (const LoopId id : std::views::reverse(instr.over)) {
      Loop& loop = kernel.loops[id];
      const Size longer = run * ceil_div(loop.extent, loop.lanes * loop.chains);
      // Unless it is short at every size in the ranges: to assume so would cost the longest calls another plan.
      if (min(longer, kLongestRun) != longer) {
        loop.block = std::max<std::int64_t>(kLongestRun / run.typical(), 1) * loop.chains;
        break;
      }
      run = longer;
    }
  }
}

std::vector<double> count_evaluations(const Kernel& kernel) {
  // For each loop, itself and the loops around it.
  std::vector<LoopSet> around(kernel.loops.size());
  const auto enclosing = [&](LoopSet set) {
    LoopSet all = 0;
    for (; set != 0; set &= set - 1) all |= around[std::countr_zero(set)];
    return all;
  };
  LoopSet open = 0;
  for (const Level& level : kernel.nest) around[level.loop] = open |= loop_bit(level.loop);
  for (const Instr& instr : std::views::reverse(kernel.body)) {
    open = enclosing(instr.loops);
    for (const LoopId loop : instr.over) around[loop] = open |= loop_bit(loop);
  }
  std::vector<double> counts;
  counts.reserve(kernel.body.size());
  for (const Instr& instr : kernel.body) counts.push_back(kernel.iterations(enclosing(instr.loops)));
  return counts;
}

double estimate_cycles(const Kernel& kernel, const ir::Target& target) {
  LoopSet vector_loops = 0;
  LoopSet row_loops = 0;
  for (LoopId loop = 0; loop < std::ssize(kernel.loops); ++loop) {
    if (kernel.loops[loop].lanes > 1) vector_loops |= loop_bit(loop);
    if (kernel.loops[loop].rows > 1) row_loops |= loop_bit(loop);
  }
  const auto lanes = static_cast<double>(native_lanes(kernel, target));
  double cycles = kernel.iterations(kernel.loops_of(kernel.destination)) / lanes;
  for (const Instr& instr : kernel.body) {
    const double turns = kernel.iterations(instr.loops) / ((instr.loops & vector_loops) != 0 ? lanes : 1);
    // Loads seldom hit the first-level cache unless a tile shares them.
    cycles += turns * (instr.kind == Kind::Load && row_loops == 0 ? 1 : op_cost(instr) / 2);
  }
  return cycles;
}

}  // namespace kiln::lower
