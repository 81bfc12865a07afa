#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "compiler/lower/schedule.h"

namespace kiln::lower {
namespace {

/// Enough sums in flight to keep two FMA units busy.
constexpr std::int64_t kSumsInFlight = 8;
constexpr std::int64_t kMostRows = 14;
/// A group's sum is written out up to this length.
constexpr std::int64_t kLongestWrittenGroup = 16;

/// The innermost product of a contraction. The rows of a tile share the loads of `b`, and `a` is its first factor.
struct Factors {
  const Instr& a;
  const Instr& b;
  InstrId b_id = 0;
  /// How many factors like `a` it has.
  std::int64_t a_count = 1;
  /// The sum within a group, where the contraction scales and adds such sums.
  const Instr* group = nullptr;
  /// The loops of both sums, outermost first.
  std::vector<LoopId> depth;
  LoopSet depth_set = 0;
};

std::optional<Factors> find_factors(const Kernel& kernel, const Instr& reduce) {
  const auto is_sum = [&](const Instr& instr) { return instr.kind == Instr::Kind::Reduce; };
  const Instr& innermost = *std::ranges::find_if(kernel.body, is_sum);
  const Instr& product = kernel.body[innermost.operands[0]];
  if (product.kind != Instr::Kind::Scalar || (product.op != ir::ScalarOp::Mul && ir::traits(product.op).products == 0))
    return std::nullopt;
  InstrId b = product.operands.back();
  if (kernel.body[b].kind == Instr::Kind::Scalar && kernel.body[b].op == ir::ScalarOp::Cast)
    b = kernel.body[b].operands[0];
  Factors factors{kernel.body[product.operands[0]],          kernel.body[b], b,
                  std::ssize(product.operands) - 1,          nullptr,        reduce.over,
                  reduce.own_loops() | innermost.own_loops()};
  if (factors.a.kind != Instr::Kind::Load || factors.b.kind != Instr::Kind::Load) return std::nullopt;
  if (&innermost != &reduce) {
    factors.group = &innermost;
    factors.depth.insert(factors.depth.end(), innermost.over.begin(), innermost.over.end());
  }
  return factors;
}

/// The loop along which `b` lies in memory, with its lanes set; or -1.
LoopId choose_lanes(Kernel& kernel, const Instr& reduce, const Factors& factors, const ir::Target& target) {
  const std::int64_t native = target.lanes(reduce.dtype);
  for (const Level& level : kernel.nest) {
    Loop& loop = kernel.loops[level.loop];
    loop.lanes =
        loop.extent.is_constant() ? std::min(reduce.number, ir::round_up(loop.extent.fixed(), native)) : reduce.number;
    const bool fills_a_vector = !loop.extent.is_constant() || loop.extent >= native || reduce.number == native;
    if (fills_a_vector && kernel.stride(factors.b.index, level.loop) == 1 &&
        kernel.stride(factors.a.index, level.loop)) {
      loop.vector_width = native;
      return level.loop;
    }
    loop.lanes = 1;
  }
  return -1;
}

bool can_load_by_lane(const Kernel& kernel, const Factors& factors, LoopId lanes, const ir::Target& target) {
  const LoopId innermost = factors.depth.back();
  const Size turns = kernel.loops[innermost].extent;
  return target.multiplies_by_lane() && ir::size_of(factors.a.dtype) * kTurnsInARegister == target.vector_bytes &&
         (factors.a.loops & loop_bit(lanes)) == 0 && kernel.stride(factors.a.index, innermost) == 1 &&
         turns.typical() >= 2 * kTurnsInARegister;
}

std::int64_t most_rows(const Kernel& kernel, const Factors& factors, LoopId lanes, const ir::Target& target) {
  const std::int64_t vectors = kernel.loops[lanes].lanes / kernel.loops[lanes].vector_width;
  const bool by_lane = kernel.loops[factors.depth.back()].loads_by_lane;
  // Beside the rows' own, registers hold one row of b and one element of a; without FMA, a product too.
  const std::int64_t spare = target.vector_registers - vectors - (by_lane ? 0 : 1) - (target.is_bare_sse2() ? 1 : 0);
  // A sum may need a second register: for its group's sum, or for a vector of a that a sliding window uses again.
  // Where a group is a loop, the sums over groups wait on the stack meanwhile.
  const bool needs_two = (factors.group != nullptr && !by_lane) || (factors.a.loops & loop_bit(lanes)) != 0;
  return std::clamp<std::int64_t>(spare / (vectors * (needs_two ? 2 : 1) + (by_lane ? factors.a_count : 0)), 1,
                                  kMostRows);
}

std::int64_t rows_for(std::int64_t extent, std::int64_t most, const ir::Target& target) {
  // Tiles of one height are half the code.
  for (std::int64_t rows = most; target.runs_seldom && 3 * rows >= most; --rows) {
    if (extent % rows == 0) return rows;
  }
  return ir::ceil_div(extent, ir::ceil_div(extent, most));
}

/// The loop that fills tiles best among those that `b` does not depend on, with its rows set; or -1.
LoopId choose_rows(Kernel& kernel, const Factors& factors, LoopId lanes, const ir::Target& target) {
  const std::int64_t vectors = kernel.loops[lanes].lanes / kernel.loops[lanes].vector_width;
  const std::int64_t most = most_rows(kernel, factors, lanes, target);
  LoopId best = -1;
  std::int64_t best_rows = 1;
  for (const Level& level : kernel.nest) {
    if ((factors.b.loops & loop_bit(level.loop)) != 0) continue;
    const Size extent = kernel.loops[level.loop].extent;
    const std::int64_t rows = extent.is_constant() ? rows_for(extent.fixed(), most, target) : most;
    // An inner loop's rows are neighbours in memory, so it wins unless its tiles are too small.
    if (rows >= best_rows || rows * vectors >= kSumsInFlight) {
      best = level.loop;
      best_rows = rows;
    }
  }
  if (best >= 0) kernel.loops[best].rows = best_rows;
  return best;
}

void unroll_depth(Kernel& kernel, const Factors& factors, std::int64_t sums) {
  Loop& innermost = kernel.loops[factors.depth.back()];
  if (factors.group != nullptr) {
    innermost.unroll =
        innermost.loads_by_lane ? kTurnsInARegister : std::min(innermost.extent.fixed(), kLongestWrittenGroup);
  } else if (innermost.extent.is_constant() && innermost.extent <= 7) {
    innermost.unroll = innermost.extent.fixed();
  } else {
    innermost.chains = std::max<std::int64_t>(kSumsInFlight / sums, 1);
    const std::int64_t turns = sums < 2 * kSumsInFlight ? 2 : 1;
    innermost.unroll = std::max(innermost.chains, innermost.loads_by_lane ? kTurnsInARegister : turns);
  }
}

/// Written out for each register, an epilogue of more than a bias is most of what LLVM has to compile.
bool has_long_epilogue(const Kernel& kernel, InstrId reduce, LoopId lanes) {
  int cost = 0;
  for (const Instr& instr : kernel.body | std::views::drop(reduce + 1))
    cost += instr.kind == Instr::Kind::Scalar ? ir::traits(instr.op).cost : 0;
  return cost > 1 || kernel.stride(kernel.destination, lanes) != 1;
}

/// Into how many groups the rows had better fall, one for each thread. A thread that keeps to its rows from layer to
/// layer finds them in its own cache, but it reads all of b, which enough rows must repay.
Size row_groups(Size rows, std::int64_t depth, std::int64_t columns, const ir::Target& target) {
  constexpr std::int64_t kFewestRows = 24;

  const std::int64_t rows_in_group = std::max(kFewestRows, depth * columns / (depth + columns) / 8);
  return min(max(rows / rows_in_group, 1), target.threads);
}

/// Orders the nest as: batches, blocks of rows, panels of columns, the rows of a block. A block of `a` then stays in
/// the second-level cache while every panel of `b` passes over it.
void block_for_cache(Kernel& kernel, const Instr& reduce, const Factors& factors, LoopId rows,
                     const ir::Target& target) {
  std::vector<Level> batches;
  std::vector<Level> columns;
  std::vector<Level> row_levels;
  for (Level level : kernel.nest) {
    level.count = kernel.loops[level.loop].tiles();
    const bool in_a = (factors.a.loops & loop_bit(level.loop)) != 0;
    const bool in_b = (factors.b.loops & loop_bit(level.loop)) != 0;
    (!in_b ? row_levels : in_a && kernel.loops[level.loop].lanes == 1 ? batches : columns).push_back(level);
  }
  std::ranges::stable_partition(row_levels, [&](const Level& level) { return level.loop != rows; });

  LoopSet column_loops = 0;
  LoopSet row_loops = 0;
  for (const Level& level : row_levels) row_loops |= loop_bit(level.loop);
  for (const Level& level : columns) column_loops |= loop_bit(level.loop);
  const auto turns = static_cast<std::int64_t>(kernel.iterations(factors.depth_set));
  const std::int64_t depth_bytes = turns * factors.a_count * ir::size_of(factors.a.dtype);
  const auto column_count = static_cast<std::int64_t>(kernel.iterations(column_loops));
  // Each group's weights follow their scale.
  const std::int64_t b_depth =
      turns + (factors.group != nullptr ? static_cast<std::int64_t>(kernel.iterations(reduce.own_loops())) : 0);
  const std::int64_t b_bytes = b_depth * column_count * ir::size_of(factors.b.dtype);
  // Each block reads all of b. Where b stays in the cache that is cheap, and small blocks keep a nearer still.
  const bool b_is_small = b_bytes <= target.l2_bytes / 2;
  const auto a_bytes = static_cast<std::int64_t>(kernel.iterations(row_loops)) * depth_bytes;
  const bool has_small_blocks = b_is_small && a_bytes > target.l2_bytes / 4;
  const std::int64_t budget = has_small_blocks ? target.l1_bytes / 2 : target.l2_bytes * 3 / 2;

  Size all_rows = 1;
  Size tiles_in_group = 1;
  for (const Level& level : row_levels) {
    all_rows *= kernel.loops[level.loop].extent;
    tiles_in_group *= level.count;
  }
  if (batches.empty()) {
    tiles_in_group = ceil_div(tiles_in_group, row_groups(all_rows, turns, column_count, target));
  }

  std::vector<Level> block;
  Size bytes = depth_bytes * (rows >= 0 ? kernel.loops[rows].rows : 1);
  if ((factors.a.loops & column_loops) != 0) bytes *= static_cast<std::int64_t>(kernel.iterations(column_loops));
  for (const std::vector<Level> all = std::exchange(row_levels, {}); const Level& level : std::views::reverse(all)) {
    const Size blocks = ceil_div(level.count, min(max(budget / bytes, 1), tiles_in_group));
    const Size tiles = ceil_div(level.count, blocks);
    if (tiles != 1 || blocks == 1) block.insert(block.begin(), {level.loop, tiles, 1});
    if (blocks != 1) row_levels.insert(row_levels.begin(), {level.loop, blocks, tiles});
    bytes *= tiles;
    tiles_in_group = ceil_div(tiles_in_group, tiles);
  }

  kernel.nest = batches;
  for (const auto* levels : {&row_levels, &columns, &block})
    kernel.nest.insert(kernel.nest.end(), levels->begin(), levels->end());

  // The next panel, where panels go by once; or the next batch's b, where b is small enough to stay.
  const auto is_constant = [&](const Affine::Term& term) { return term.coefficient.is_constant(); };
  const auto has_constant_extent = [&](LoopId loop) { return kernel.loops[loop].extent.is_constant(); };
  if ((factors.a.loops & column_loops) != 0 || !std::ranges::all_of(factors.b.index.terms, is_constant) ||
      !factors.b.index.constant.is_constant() || !std::ranges::all_of(factors.depth, has_constant_extent)) {
    return;
  }
  if (!block.empty() && !columns.empty() && !has_small_blocks) {
    kernel.prefetch = {factors.b_id, static_cast<std::int32_t>(kernel.nest.size() - block.size()),
                       reduce.number * b_depth, factors.depth};
  } else if (!batches.empty() && !row_levels.empty()) {
    kernel.prefetch = {factors.b_id, static_cast<std::int32_t>(batches.size()), b_depth * column_count, factors.depth};
  }
}

}  // namespace

bool schedule_tiles(Kernel& kernel, InstrId reduce_id, const ir::Target& target) {
  const Instr& reduce = kernel.body[reduce_id];
  const std::optional<Factors> found = find_factors(kernel, reduce);
  if (!found) return false;
  const Factors& factors = *found;

  const LoopId lanes = choose_lanes(kernel, reduce, factors, target);
  if (lanes < 0) return false;
  kernel.loops[factors.depth.back()].loads_by_lane = can_load_by_lane(kernel, factors, lanes, target);
  const LoopId rows = choose_rows(kernel, factors, lanes, target);
  unroll_depth(kernel, factors,
               (rows < 0 ? 1 : kernel.loops[rows].rows) * kernel.loops[lanes].lanes / kernel.loops[lanes].vector_width);
  block_for_cache(kernel, reduce, factors, rows, target);
  if (rows >= 0 && kernel.loops[rows].rows > 2)
    kernel.loops[rows].has_rolled_epilogue = has_long_epilogue(kernel, reduce_id, lanes);

  // A tile is long enough to pay for the divisions that find it, so tasks may go all the way in.
  kernel.task_levels = 0;
  while (kernel.task_levels < std::ssize(kernel.nest) && kernel.tasks().smallest() < kEnoughTasks) ++kernel.task_levels;
  return true;
}

}  // namespace kiln::lower
