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

/// The loop that fills tiles best among those that `b` does not depend on, with its rows set; or -1.
LoopId choose_rows(Kernel& kernel, const Factors& factors, LoopId lanes, const ir::Target& target) {
  const std::int64_t vectors = kernel.loops[lanes].lanes / kernel.loops[lanes].vector_width;
  // Beside the sums, registers hold one row of b and one element of a; without FMA, a product too.
  const std::int64_t spare = target.vector_registers - vectors - (target.vector_bytes == 16 ? 2 : 1);
  const std::int64_t most =
      std::clamp<std::int64_t>(spare / vectors / (factors.group != nullptr ? 2 : 1), 1, kMostRows);

  LoopId best = -1;
  std::int64_t best_rows = 1;
  for (const Level& level : kernel.nest) {
    if ((factors.b.loops & loop_bit(level.loop)) != 0) continue;
    const Size extent = kernel.loops[level.loop].extent;
    const std::int64_t rows = extent.is_constant() ? ceil_div(extent, ceil_div(extent, most)).fixed() : most;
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
    innermost.unroll = std::min(innermost.extent.fixed(), kLongestWrittenGroup);
  } else if (innermost.extent.is_constant() && innermost.extent <= 7) {
    innermost.unroll = innermost.extent.fixed();
  } else {
    innermost.chains = std::max<std::int64_t>(kSumsInFlight / sums, 1);
    innermost.unroll = std::max<std::int64_t>(innermost.chains, 2);
  }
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
  const LoopId rows = choose_rows(kernel, factors, lanes, target);
  unroll_depth(kernel, factors,
               (rows < 0 ? 1 : kernel.loops[rows].rows) * kernel.loops[lanes].lanes / kernel.loops[lanes].vector_width);
  block_for_cache(kernel, reduce, factors, rows, target);

  // A tile is long enough to pay for the divisions that find it, so tasks may go all the way in.
  kernel.task_levels = 0;
  while (kernel.task_levels < std::ssize(kernel.nest) && kernel.tasks().smallest() < kEnoughTasks) ++kernel.task_levels;
  return true;
}

}  // namespace kiln::lower
