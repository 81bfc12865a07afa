// The part of BodyEmitter that emits reductions, contractions among them.

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "compiler/codegen/body_emitter.h"

namespace kiln::codegen {
namespace {

constexpr std::int64_t kCacheLineBytes = 64;

lower::LoopSet own_loops(const lower::Instr& reduce) {
  lower::LoopSet loops = 0;
  for (const lower::LoopId loop : reduce.over) loops |= lower::loop_bit(loop);
  return loops;
}

void emit_prefetch(Builder& b, llvm::Value* pointer) {
  // For reading, into the second-level cache, as data.
  b.CreateIntrinsic(llvm::Intrinsic::prefetch, {b.getPtrTy()}, {pointer, b.getInt32(0), b.getInt32(2), b.getInt32(1)});
}

}  // namespace

void BodyEmitter::reduce(lower::InstrId id) {
  const lower::Instr& instr = kernel_.body[id];
  const lower::LoopId own_lanes = lane_loop(own_loops(instr));
  const std::int64_t lanes = width(instr.loops | own_loops(instr));
  const std::vector<Slot> results = slots(instr.loops);
  const std::size_t count = own_lanes < 0 ? results.size() : kernel_.loops[own_lanes].lanes / lanes;
  Carried sums(count, widen(b_, identity_of(b_, instr.op, instr.dtype), lanes));
  reduce_over(instr, 0, sums);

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

void BodyEmitter::reduce_over(const lower::Instr& instr, std::size_t depth, Carried& sums) {
  if (depth == instr.over.size()) {
    accumulate(instr, sums);
    return;
  }
  hoist(instr.operands[0]);
  const lower::LoopId id = instr.over[depth];
  const lower::Loop& loop = kernel_.loops[id];
  const auto turn = [&](llvm::Value* base, std::int64_t offset) {
    bind(id, {base, offset, std::min(loop.lanes, loop.extent - offset)}, [&] {
      if (depth + 1 == instr.over.size()) prefetch_weights(instr);
      reduce_over(instr, depth + 1, sums);
    });
  };

  const std::int64_t step = loop.lanes * loop.unroll;
  const std::int64_t rounds = loop.extent / step > 1 ? loop.extent / step : 0;
  if (rounds > 0) {
    emit_loop(b_, b_.getInt64(0), b_.getInt64(rounds), sums, [&](llvm::Value* round) {
      llvm::Value* base = b_.CreateNSWMul(round, b_.getInt64(step));
      for (std::int64_t offset = 0; offset < step; offset += loop.lanes) turn(base, offset);
    });
  }
  for (std::int64_t offset = rounds * step; offset < loop.extent; offset += loop.lanes) turn(nullptr, offset);
}

void BodyEmitter::accumulate(const lower::Instr& instr, Carried& sums) {
  const lower::LoopSet loops = instr.loops | own_loops(instr);
  const std::int64_t lanes = width(loops);
  const lower::Instr& term = kernel_.body[instr.operands[0]];
  const bool sums_products =
      instr.op == ir::ScalarOp::Add && term.kind == lower::Instr::Kind::Scalar && term.op == ir::ScalarOp::Mul;
  const std::vector<Slot> all = slots(loops);
  for (std::size_t i = 0; i < all.size(); ++i) {
    llvm::Value* sum = nullptr;
    if (sums_products) {
      llvm::Value* b = wide_value(term.operands[1], all[i], lanes);
      const std::array operands{wide_value(term.operands[0], all[i], lanes), b, sums[i]};
      sum = emit_scalar_op(b_, target_, ir::ScalarOp::MulAdd, instr.dtype, instr.dtype, operands);
    } else {
      sum = combine(instr, sums[i], wide_value(instr.operands[0], all[i], lanes));
    }
    // Lanes past the end of a reduced loop must not count.
    const std::int64_t active = active_lanes(loops, all[i]);
    if (lane_loop(own_loops(instr)) >= 0 && active < lanes) {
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
  const std::int64_t turns = kernel_.loops[reduce.over.back()].unroll;
  if (!kernel_.prefetch || tiles_[reduce.over.back()].offset % turns != 0) return;
  const lower::Instr& load = kernel_.body[kernel_.prefetch->load];
  const std::int64_t size = ir::size_of(load.dtype);
  const std::int64_t run_bytes = kernel_.prefetch->elements * size;
  const auto depth = static_cast<std::int64_t>(kernel_.iterations(own_loops(reduce)));
  const std::int64_t bytes_per_turn = ir::ceil_div(run_bytes, panel_tiles_ * depth);

  lower::LoopSet within_run = 0;
  for (std::size_t level = kernel_.prefetch->level; level < kernel_.nest.size(); ++level)
    within_run |= lower::loop_bit(kernel_.nest[level].loop);
  lower::Affine bytes{load.index.constant * size + run_bytes, {}};
  for (const auto& term : load.index.terms) {
    const lower::LoopSet loops = kernel_.body[term.instr].loops;
    if ((loops & (within_run | own_loops(reduce))) == 0) bytes.terms.push_back({term.instr, term.coefficient * size});
  }
  std::int64_t stride = bytes_per_turn;
  for (const lower::LoopId loop : std::views::reverse(reduce.over)) {
    const auto counter = std::ranges::find(kernel_.body, lower::loop_bit(loop), &lower::Instr::loops);
    bytes.terms.push_back({static_cast<lower::InstrId>(counter - kernel_.body.begin()), stride});
    stride *= kernel_.loops[loop].extent;
  }

  std::int64_t constant = 0;
  llvm::Value* share = b_.CreateNSWMul(panel_share_, b_.getInt64(run_bytes / panel_tiles_));
  llvm::Value* pointer =
      b_.CreatePtrAdd(parameters_[load.number], b_.CreateNSWAdd(share, first_lane(bytes, 0, constant)));
  for (std::int64_t line = 0; line < bytes_per_turn * turns; line += kCacheLineBytes) {
    emit_prefetch(b_, b_.CreatePtrAdd(pointer, b_.getInt64(constant + line)));
  }
}

// A tile's rows lie far apart, so the CPU cannot foresee them. Asked for now, they arrive while the sums are made.
void BodyEmitter::prefetch_epilogue() {
  const auto fetch = [&](std::int64_t parameter, ir::DType dtype, const lower::Affine& index) {
    const lower::LoopSet loops = kernel_.loops_of(index);
    const bool fills_tile =
        (loops & ~bound_) == 0 && (loops & row_loops_) != 0 && kernel_.stride(index, lane_loop(loops)) == 1;
    for (const Slot slot : fills_tile ? slots(loops) : std::vector<Slot>()) {
      if (slot.vector * width(loops) * ir::size_of(dtype) % kCacheLineBytes == 0)
        emit_prefetch(b_, access(parameter, dtype, index, slot).pointer);
    }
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
