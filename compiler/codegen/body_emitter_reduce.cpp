// The part of BodyEmitter that emits reductions, contractions among them.

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "compiler/codegen/body_emitter.h"
#include "compiler/codegen/dots.h"

namespace kiln::codegen {
namespace {

void emit_prefetch(Builder& b, llvm::Value* pointer, bool to_write = false) {
  // Into the second-level cache, as data.
  b.CreateIntrinsic(llvm::Intrinsic::prefetch, {b.getPtrTy()},
                    {pointer, b.getInt32(to_write ? 1 : 0), b.getInt32(2), b.getInt32(1)});
}

llvm::Value* total_at(Builder& b, llvm::Value* totals, const Carried& sums, std::size_t i) {
  return b.CreateConstGEP1_64(sums[i]->getType(), totals, i);
}

/// With `keeps_rest`, each sum keeps what rounding left out of its total, as in Kahan's summation, so that any number
/// of blocks is as exact.
void move_into_totals(Builder& b, Carried& sums, llvm::Value* totals, bool keeps_rest) {
  for (std::size_t i = 0; i < sums.size(); ++i) {
    llvm::Type* type = sums[i]->getType();
    llvm::Value* before = b.CreateLoad(type, total_at(b, totals, sums, i));
    llvm::Value* total = b.CreateFAdd(before, sums[i]);
    b.CreateStore(total, total_at(b, totals, sums, i));
    llvm::Value* rest = b.CreateFSub(sums[i], b.CreateFSub(total, before));
    llvm::Value* is_finite =
        b.CreateFCmpOLT(b.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, rest), llvm::ConstantFP::getInfinity(type));
    sums[i] = b.CreateSelect(keeps_rest ? is_finite : b.getFalse(), rest, llvm::Constant::getNullValue(type));
  }
}

}  // namespace

void BodyEmitter::reduce(lower::InstrId id) {
  const lower::Instr& instr = kernel_.body[id];
  const lower::LoopId own_lanes = lane_loop(instr.own_loops());
  const std::int64_t lanes = width(instr.loops | instr.own_loops());
  const std::vector<Slot> results = slots(instr.loops);
  const std::size_t count = own_lanes < 0 ? results.size() : kernel_.loops[own_lanes].lanes / lanes;
  const std::int64_t chains = instr.over.empty() ? 1 : kernel_.loops[instr.over.back()].chains;
  Carried sums(count * chains, widen(b_, identity_of(b_, instr.op, instr.dtype), lanes));
  const bool has_blocks =
      std::ranges::any_of(instr.over, [&](lower::LoopId loop) { return kernel_.loops[loop].block > 0; });
  // A tile leaves no registers for them.
  llvm::Value* totals = has_blocks ? park(b_, sums) : nullptr;
  reduce_over(instr, 0, sums, totals);
  for (std::size_t i = 0; has_blocks && i < sums.size(); ++i)
    sums[i] = combine(instr, sums[i], b_.CreateLoad(sums[i]->getType(), total_at(b_, totals, sums, i)));
  for (std::size_t i = sums.size(); i-- > count;) sums[i - count] = combine(instr, sums[i - count], sums[i]);
  sums.resize(count);

  if (own_lanes >= 0) {
    llvm::Value* all = sums.front();
    for (std::size_t i = 1; i < sums.size(); ++i) all = combine(instr, all, sums[i]);
    for (auto half = static_cast<unsigned>(lanes / 2); half > 1; half /= 2) {
      llvm::Value* low = b_.CreateShuffleVector(all, llvm::createSequentialMask(0, half, 0));
      all = combine(instr, low, b_.CreateShuffleVector(all, llvm::createSequentialMask(half, half, 0)));
    }
    llvm::Value* low = b_.CreateExtractElement(all, std::uint64_t{0});
    sums = {combine(instr, low, b_.CreateExtractElement(all, 1))};
  }
  for (std::size_t i = 0; i < results.size(); ++i) scopes_.back()[{id, results[i].row, results[i].vector}] = sums[i];
}

void BodyEmitter::reduce_over(const lower::Instr& instr, std::size_t depth, Carried& sums, llvm::Value* totals) {
  if (instr.over.empty()) return accumulate(instr, sums);
  hoist(instr.operands[0]);
  const lower::LoopId id = instr.over[depth];
  const lower::Loop& loop = kernel_.loops[id];
  if (loop.is_ragged) return reduce_ragged(instr, sums);
  const auto turn = [&](const Tile& tile) {
    bind(id, tile, [&] {
      if (depth + 1 < instr.over.size()) return reduce_over(instr, depth + 1, sums, totals);
      prefetch_weights(instr);
      const std::size_t count = sums.size() / loop.chains;
      accumulate(instr, std::span(sums).subspan(tile.offset % loop.chains * count, count));
    });
  };
  const std::int64_t step = loop.lanes * loop.unroll;
  const auto round = [&](llvm::Value* number) {
    llvm::Value* base = b_.CreateNSWMul(number, b_.getInt64(step));
    loops_by_lane_ = loop.loads_by_lane ? lower::loop_bit(id) : 0;
    for (std::int64_t offset = 0; offset < step; offset += loop.lanes) turn({base, offset, loop.lanes});
    loops_by_lane_ = 0;
  };

  if (loop.extent.is_constant()) {
    const std::int64_t extent = loop.extent.fixed();
    const std::int64_t rounds = extent / step > 1 ? extent / step : 0;
    if (loop.block > 0) {
      emit_blocks(instr, loop, b_.getInt64(rounds), sums, totals, round);
    } else if (rounds > 0) {
      emit_loop(b_, b_.getInt64(0), b_.getInt64(rounds), sums, round);
    }
    for (std::int64_t offset = rounds * step; offset < extent; offset += loop.lanes)
      turn({nullptr, offset, std::min(loop.lanes, extent - offset)});
    return;
  }
  llvm::Value* extent = parameters_.value_of(loop.extent);
  if (step == 1 && loop.block == 0) return emit_loop(b_, b_.getInt64(0), extent, sums, round);
  llvm::Value* rounds = b_.CreateUDiv(extent, b_.getInt64(step));
  if (loop.block > 0) {
    emit_blocks(instr, loop, rounds, sums, totals, round);
  } else {
    emit_loop_or_skip(b_, b_.getInt64(0), rounds, sums, round);
  }
  if (step == 1) return;
  llvm::Value* turns = b_.CreateUDiv(b_.CreateNSWAdd(extent, b_.getInt64(loop.lanes - 1)), b_.getInt64(loop.lanes));
  emit_loop_or_skip(b_, b_.CreateNSWMul(rounds, b_.getInt64(loop.unroll)), turns, sums, [&](llvm::Value* number) {
    turn({b_.CreateNSWMul(number, b_.getInt64(loop.lanes)), 0, loop.lanes, loop.lanes > 1 ? extent : nullptr});
  });
}

void BodyEmitter::reduce_ragged(const lower::Instr& instr, Carried& sums) {
  const lower::LoopId loop = instr.over.front();
  llvm::Value* begin = scalar(instr.operands[1]);
  llvm::Value* end = b_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, begin, scalar(instr.operands[2]));
  // A bound may be one past the last item.
  llvm::Value* last = b_.CreateNSWSub(parameters_.value_of(kernel_.body[instr.operands[2]].extent), b_.getInt64(2));
  emit_loop_or_skip(b_, begin, end, sums, [&](llvm::Value* item) {
    for (const lower::Instr& load : kernel_.body) {
      if (load.lookahead == 0 || (load.loops & ~bound_) != lower::loop_bit(loop)) continue;
      llvm::Value* ahead = b_.CreateNSWAdd(item, b_.getInt64(load.lookahead));
      bind(loop, {b_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, ahead, last)},
           [&] { prefetch_vectors(load.number, load.dtype, load.index); });
    }
    bind(loop, {item}, [&] { accumulate(instr, sums); });
  });
}

void BodyEmitter::emit_blocks(const lower::Instr& instr, const lower::Loop& loop, llvm::Value* rounds, Carried& sums,
                              llvm::Value* totals, llvm::function_ref<void(llvm::Value*)> round) {
  // A few blocks add up exactly enough as they are.
  constexpr double kFewTerms = 4096;
  const bool is_long = parameters_.sizes_vary() || kernel_.iterations(instr.own_loops()) > kFewTerms;
  llvm::Value* length = b_.getInt64(ir::ceil_div(loop.block, loop.unroll));
  // One block even of no rounds, since the loops around this one count on it to empty the sums.
  llvm::Value* last =
      b_.CreateUDiv(b_.CreateBinaryIntrinsic(llvm::Intrinsic::usub_sat, rounds, b_.getInt64(1)), length);
  emit_loop(b_, b_.getInt64(0), b_.CreateNSWAdd(last, b_.getInt64(1)), sums, [&](llvm::Value* block) {
    llvm::Value* begin = b_.CreateNSWMul(block, length);
    llvm::Value* end = b_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, b_.CreateNSWAdd(begin, length), rounds);
    emit_loop_or_skip(b_, begin, end, sums, round);
    move_into_totals(b_, sums, totals, is_long);
  });
}

void BodyEmitter::accumulate(const lower::Instr& instr, std::span<llvm::Value*> sums) {
  const lower::LoopSet loops = instr.loops | instr.own_loops();
  const std::int64_t lanes = width(loops);
  const lower::Instr& term = kernel_.body[instr.operands[0]];
  const bool sums_products =
      instr.op == ir::ScalarOp::Add && term.kind == lower::Instr::Kind::Scalar && term.op == ir::ScalarOp::Mul;
  const bool sums_dots =
      instr.op == ir::ScalarOp::Add && term.kind == lower::Instr::Kind::Scalar && ir::traits(term.op).products > 0;
  const std::vector<Slot> all = slots(loops);
  // A dot goes over the whole tile once for each of its parts, so that only one part's weights hold registers.
  for (std::size_t step = 0; step < all.size() * (sums_dots ? term.operands.size() - 1 : 1); ++step) {
    const std::size_t i = step % all.size();
    llvm::Value* sum = nullptr;
    if (sums_dots) {
      const std::size_t part = step / all.size();
      llvm::Value* words = wide_value(term.operands.back(), all[i], lanes);
      sum = emit_dot(b_, target_, {term.op, part, wide_value(term.operands[part], all[i], lanes), words, sums[i]});
    } else if (sums_products) {
      llvm::Value* b = wide_value(term.operands[1], all[i], lanes);
      const std::array operands{wide_value(term.operands[0], all[i], lanes), b, sums[i]};
      sum = emit_scalar_op(b_, target_, ir::ScalarOp::MulAdd, instr.dtype, instr.dtype, operands);
    } else {
      sum = combine(instr, sums[i], wide_value(instr.operands[0], all[i], lanes));
    }
    // Lanes past the end of a reduced loop must not count.
    const std::int64_t active = active_lanes(loops, all[i]);
    if (llvm::Value* mask = lane_mask(instr.own_loops(), all[i])) {
      sum = b_.CreateSelect(mask, sum, sums[i]);
    } else if (lane_loop(instr.own_loops()) >= 0 && active < lanes) {
      llvm::SmallVector<int, 16> blend;
      for (std::int64_t lane = 0; lane < lanes; ++lane)
        blend.push_back(static_cast<int>(lane < active ? lane : lanes + lane));
      sum = b_.CreateShuffleVector(sum, sums[i], blend);
    }
    sums[i] = sum;
  }
}

llvm::Value* BodyEmitter::combine(const lower::Instr& instr, llvm::Value* left, llvm::Value* right) {
  return emit_scalar_op(b_, target_, instr.op, instr.dtype, instr.dtype, std::array{left, right});
}

// Weights come from memory more slowly than one tile uses them, so fetching a panel is spread over all the tiles of
// the panel before it.
void BodyEmitter::prefetch_weights(const lower::Instr& reduce) {
  if (!kernel_.prefetch || kernel_.prefetch->depth.back() != reduce.over.back()) return;
  // A long run of turns fetches in several places, or its requests would queue.
  const std::int64_t unroll = kernel_.loops[reduce.over.back()].unroll;
  const std::int64_t turns = unroll > 8 && unroll % 4 == 0 ? 4 : unroll;
  if (tiles_[reduce.over.back()].offset % turns != 0) return;
  lower::LoopSet depth_loops = 0;
  for (const lower::LoopId loop : kernel_.prefetch->depth) depth_loops |= lower::loop_bit(loop);
  const lower::Instr& load = kernel_.body[kernel_.prefetch->load];
  const std::int64_t size = ir::size_of(load.dtype);
  const auto depth = static_cast<std::int64_t>(kernel_.iterations(depth_loops));

  lower::LoopSet within_run = 0;
  for (std::size_t level = kernel_.prefetch->level; level < kernel_.nest.size(); ++level)
    within_run |= lower::loop_bit(kernel_.nest[level].loop);
  lower::Affine next_run{(load.index.constant + kernel_.prefetch->elements) * size, {}};
  for (const auto& term : load.index.terms) {
    const lower::LoopSet loops = kernel_.body[term.instr].loops;
    if ((loops & (within_run | depth_loops)) == 0) next_run.terms.push_back({term.instr, term.coefficient * size});
  }
  lower::Affine turn;
  ir::Size stride = 1;
  for (const lower::LoopId loop : std::views::reverse(kernel_.prefetch->depth)) {
    const auto counter = std::ranges::find(kernel_.body, lower::loop_bit(loop), &lower::Instr::loops);
    turn.terms.push_back({static_cast<lower::InstrId>(counter - kernel_.body.begin()), stride});
    stride *= kernel_.loops[loop].extent;
  }

  const auto bytes_of = [&](llvm::Value* count) { return b_.CreateNSWMul(count, prefetched_per_turn_); };
  std::int64_t known_bytes = 0;
  std::int64_t known_turns = 0;
  llvm::Value* pointer = b_.CreatePtrAdd(parameters_.buffer(load.number), first_lane(next_run, 0, known_bytes));
  pointer = b_.CreatePtrAdd(pointer, bytes_of(b_.CreateNSWMul(panel_share_, b_.getInt64(depth))));
  pointer = b_.CreatePtrAdd(pointer, bytes_of(first_lane(turn, 0, known_turns)));
  pointer = b_.CreatePtrAdd(pointer, b_.CreateNSWAdd(bytes_of(b_.getInt64(known_turns)), b_.getInt64(known_bytes)));
  if (const auto* bytes = llvm::dyn_cast<llvm::ConstantInt>(prefetched_per_turn_)) {
    for (std::int64_t line = 0; line < bytes->getSExtValue() * turns; line += ir::kCacheLineBytes)
      emit_prefetch(b_, b_.CreatePtrAdd(pointer, b_.getInt64(line)));
  } else {
    for (std::int64_t i = 0; i < turns; ++i) emit_prefetch(b_, b_.CreatePtrAdd(pointer, bytes_of(b_.getInt64(i))));
  }
}

void BodyEmitter::prefetch_vectors(std::int64_t parameter, ir::DType dtype, const lower::Affine& index) {
  const lower::LoopSet loops = kernel_.loops_of(index);
  if (lane_loop(loops) >= 0 && kernel_.stride(index, lane_loop(loops)) != 1) return;
  for (const Slot slot : slots(loops)) {
    if (slot.vector * width(loops) * ir::size_of(dtype) % ir::kCacheLineBytes == 0)
      emit_prefetch(b_, access(parameter, dtype, index, slot).pointer, parameter == 0);
  }
}

// A tile's rows lie far apart, so the CPU cannot foresee them. Asked for now, they arrive while the sums are made.
void BodyEmitter::prefetch_epilogue() {
  const auto fetch = [&](std::int64_t parameter, ir::DType dtype, const lower::Affine& index) {
    const lower::LoopSet loops = kernel_.loops_of(index);
    if ((loops & ~bound_) == 0 && (loops & row_loops_) != 0 && lane_loop(loops) >= 0)
      prefetch_vectors(parameter, dtype, index);
  };
  fetch(0, kernel_.body[kernel_.value].dtype, kernel_.destination);
  const auto is_counter = [&](const auto& term) {
    return kernel_.body[term.instr].kind == lower::Instr::Kind::Counter;
  };
  for (const lower::Instr& instr : kernel_.body) {
    if (instr.kind == lower::Instr::Kind::Load && std::ranges::all_of(instr.index.terms, is_counter))
      fetch(instr.number, instr.dtype, instr.index);
  }
}

}  // namespace kiln::codegen
