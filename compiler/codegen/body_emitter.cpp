#include "compiler/codegen/body_emitter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <ranges>

#include "compiler/ir/internal_error.h"

namespace kiln::codegen {

using llvm::Value;
using lower::Affine;
using lower::Instr;
using lower::InstrId;
using lower::loop_bit;
using lower::LoopId;
using lower::LoopSet;
using Kind = Instr::Kind;

BodyEmitter::BodyEmitter(Builder& builder, const lower::Kernel& kernel, const ir::Target& target,
                         const Parameters& parameters)
    : b_(builder),
      kernel_(kernel),
      target_(target),
      parameters_(parameters),
      tiles_(kernel.loops.size()),
      depths_(kernel.loops.size()) {
  for (LoopId loop = 0; loop < std::ssize(kernel.loops); ++loop) {
    if (kernel.loops[loop].lanes > 1) lane_loops_ |= loop_bit(loop);
    if (kernel.loops[loop].rows > 1) row_loops_ |= loop_bit(loop);
  }
}

void BodyEmitter::bind(LoopId loop, const Tile& tile, llvm::function_ref<void()> inside) {
  tiles_[loop] = tile;
  depths_[loop] = tile.base == nullptr ? 0 : scopes_.size();
  bound_ |= loop_bit(loop);
  scopes_.emplace_back();
  inside();
  scopes_.pop_back();
  bound_ &= ~loop_bit(loop);
}

void BodyEmitter::bind_turn(LoopId loop, std::int64_t turn, llvm::function_ref<void()> inside) {
  tiles_[loop] = {nullptr, turn, 1};
  bound_ |= loop_bit(loop);
  inside();
  bound_ &= ~loop_bit(loop);
  // Loading again is cheaper than spilling what was loaded.
  std::erase_if(scopes_.back(), [&](const auto& entry) {
    const Instr& instr = kernel_.body[std::get<0>(entry.first)];
    return (instr.loops & loop_bit(loop)) != 0 || instr.kind == Kind::Load;
  });
}

void BodyEmitter::hoist(InstrId root) {
  std::vector<bool> needed(root + 1);
  std::vector<InstrId> ready;
  needed[root] = true;
  for (InstrId id = root; id >= 0; --id) {
    const Instr& instr = kernel_.body[id];
    if (!needed[id]) continue;
    if ((instr.loops & ~bound_) == 0) {
      ready.push_back(id);
      continue;
    }
    for (const InstrId operand : instr.operands) needed[operand] = true;
    // An address takes a counter, or a panel's number, as a scalar, which `emit_loop` moves out of loops.
    for (const auto& term : instr.index.terms)
      needed[term.instr] = needed[term.instr] || kernel_.body[term.instr].kind == Kind::Clamp;
  }
  for (const InstrId id : std::views::reverse(ready)) {
    for (const Slot slot : slots(kernel_.body[id].loops)) value(id, slot);
  }
}

void BodyEmitter::hoist() {
  hoist(kernel_.value);
  for (const auto& term : kernel_.destination.terms) {
    if (kernel_.body[term.instr].kind == Kind::Clamp) hoist(term.instr);
  }
}

void BodyEmitter::start_running() {
  const auto instr = std::ranges::find(kernel_.body, Kind::Running, &Instr::kind);
  if (instr == kernel_.body.end()) return;
  running_.assign(slots(instr->loops).size(), widen(b_, identity_of(b_, instr->op, instr->dtype), width(instr->loops)));
}

void BodyEmitter::store() {
  const bool loops_over_rows = row_loops_ != 0 && kernel_.loops[std::countr_zero(row_loops_)].has_rolled_epilogue;
  if (loops_over_rows) {
    for_each_row([&](Value* /*row*/) { prefetch_epilogue(); }, /*hoists=*/false);
  } else if (row_loops_ != 0) {
    prefetch_epilogue();
  }
  // Reductions come first, so that nothing else holds a register while their loops run.
  std::vector<std::pair<InstrId, Value*>> parked;
  for (InstrId id = 0; id < std::ssize(kernel_.body); ++id) {
    const Instr& instr = kernel_.body[id];
    if (instr.kind != Kind::Reduce || (instr.loops & ~bound_) != 0) continue;
    value(id, {});
    if (!loops_over_rows || (instr.loops & row_loops_) == 0) continue;
    Carried sums;
    for (const Slot slot : slots(instr.loops)) sums.push_back(value(id, slot));
    parked.emplace_back(id, park(b_, sums));
  }
  if (!loops_over_rows) return store_tile();

  const auto store_row = [&](Value* row) {
    for (const auto& [id, memory] : parked) {
      const Instr& instr = kernel_.body[id];
      llvm::Type* type = type_of(b_, instr.dtype, width(instr.loops));
      const auto vectors = std::ssize(slots(instr.loops));
      Value* first = b_.CreateGEP(type, memory, b_.CreateNSWMul(row, b_.getInt64(vectors)));
      for (std::int64_t i = 0; i < vectors; ++i)
        scopes_.back()[{id, 0, i}] = b_.CreateLoad(type, b_.CreateConstGEP1_64(type, first, i));
    }
    store_tile();
  };
  for_each_row(store_row, /*hoists=*/true);
}

void BodyEmitter::for_each_row(llvm::function_ref<void(Value*)> body, bool hoists) {
  const LoopId loop = std::countr_zero(row_loops_);
  const Tile whole = tiles_[loop];
  const auto before = std::tuple(scopes_, depths_, bound_);
  for (auto& scope : scopes_)
    std::erase_if(scope,
                  [&](const auto& entry) { return (kernel_.body[std::get<0>(entry.first)].loops & row_loops_) != 0; });
  bound_ &= ~row_loops_;
  if (hoists) hoist();

  Value* first = position(whole, 0, /*is_row=*/true);
  Value* count = b_.getInt64(whole.count);
  if (whole.end != nullptr)
    count = b_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, count, b_.CreateNSWSub(whole.end, first));
  Carried none;
  emit_loop(b_, b_.getInt64(0), count, none,
            [&](Value* row) { bind(loop, {b_.CreateNSWAdd(first, row)}, [&] { body(row); }); });
  tiles_[loop] = whole;
  std::tie(scopes_, depths_, bound_) = before;
}

void BodyEmitter::store_tile() {
  for (const Slot slot : slots(bound_)) {
    Value* result = wide_value(kernel_.value, slot, width(bound_));
    const ir::DType dtype = kernel_.body[kernel_.value].dtype;
    const Access place = access(0, dtype, kernel_.destination, slot);
    if (kernel_.journal.parameter > 0) write_journal(place, slot);
    if (kernel_.combine)
      result = emit_scalar_op(b_, target_, *kernel_.combine, dtype, dtype, std::array{emit_load(b_, place), result});
    emit_store(b_, place, result);
  }
}

void BodyEmitter::write_journal(Access overwritten, Slot slot) {
  // A bool's byte is kept as it is.
  if (overwritten.dtype == ir::DType::Bool) overwritten.dtype = ir::DType::UInt8;
  const auto& [position, parameter] = kernel_.journal;
  emit_store(b_, access(parameter, ir::DType::Int64, position, slot), index_value(kernel_.destination, slot));
  emit_store(b_, access(parameter + 1, overwritten.dtype, position, slot), emit_load(b_, overwritten));
}

void BodyEmitter::set_panel_share(Value* index, Value* bytes_per_turn) {
  panel_share_ = index;
  prefetched_per_turn_ = bytes_per_turn;
}

std::size_t BodyEmitter::depth_of(LoopSet loops) const {
  std::size_t depth = 0;
  for (; loops != 0; loops &= loops - 1) depth = std::max(depth, depths_[std::countr_zero(loops)]);
  return depth;
}

LoopId BodyEmitter::lane_loop(LoopSet loops) const {
  loops &= lane_loops_;
  ir::check(std::popcount(loops) <= 1, "an instruction has lanes along two loops");
  return loops == 0 ? -1 : std::countr_zero(loops);
}

std::int64_t BodyEmitter::width(LoopSet loops) const {
  const LoopId loop = lane_loop(loops);
  return loop < 0 ? 1 : kernel_.loops[loop].vector_width;
}

std::vector<BodyEmitter::Slot> BodyEmitter::slots(LoopSet loops) const {
  const LoopId lanes = lane_loop(loops);
  const std::int64_t vectors = lanes < 0 ? 1 : ir::ceil_div(tiles_[lanes].count, width(loops));
  const std::int64_t rows = (loops & row_loops_) == 0 ? 1 : tiles_[std::countr_zero(loops & row_loops_)].count;
  std::vector<Slot> all;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t vector = 0; vector < vectors; ++vector) all.push_back({row, vector});
  }
  return all;
}

std::int64_t BodyEmitter::active_lanes(LoopSet loops, Slot slot) const {
  const LoopId loop = lane_loop(loops);
  return loop < 0 ? 1 : std::min(width(loops), tiles_[loop].count - slot.vector * width(loops));
}

Value* BodyEmitter::lane_mask(LoopSet loops, Slot slot) {
  const LoopId loop = lane_loop(loops);
  if (loop < 0 || tiles_[loop].end == nullptr) return nullptr;
  const std::int64_t lanes = width(loops);
  Value* left = b_.CreateNSWSub(tiles_[loop].end, position(tiles_[loop], slot.vector * lanes, false));
  return b_.CreateICmpSLT(b_.CreateStepVector(type_of(b_, ir::DType::Int32, lanes)),
                          widen(b_, b_.CreateTrunc(left, b_.getInt32Ty()), lanes));
}

Value* BodyEmitter::value(InstrId id, Slot slot) {
  const Instr& instr = kernel_.body[id];
  if ((instr.loops & row_loops_) == 0) slot.row = 0;
  if ((instr.loops & lane_loops_) == 0) slot.vector = 0;
  const Key key{id, slot.row, slot.vector};
  for (const auto& scope : scopes_) {
    if (const auto known = scope.find(key); known != scope.end()) return known->second;
  }
  if (instr.kind == Kind::Reduce) {
    reduce(id);
    return scopes_.back().at(key);
  }
  Value* result = compute(instr, slot);
  return scopes_.back()[key] = result;
}

Value* BodyEmitter::wide_value(InstrId id, Slot slot, std::int64_t lanes) { return widen(b_, value(id, slot), lanes); }

Value* BodyEmitter::compute(const Instr& instr, Slot slot) {
  switch (instr.kind) {
    case Kind::Counter:
      return counter(instr, slot);
    case Kind::Constant:
      return constant_of(b_, instr.dtype, instr.value);
    case Kind::Parameter:
      return parameters_.number(instr.number);
    case Kind::Index:
      return index_value(instr.index, slot);
    case Kind::Quotient:
    case Kind::Remainder:
      return divide(instr, index_value(instr.index, slot));
    case Kind::Clamp: {
      Value* index = value(instr.operands[0], slot);
      index = b_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, index, llvm::ConstantInt::get(index->getType(), 0));
      Value* last = b_.CreateNSWSub(parameters_.value_of(instr.extent), b_.getInt64(1));
      return b_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, index, widen(b_, last, width_of(index)));
    }
    case Kind::Pick: {
      std::int64_t which = 0;
      first_lane(instr.index, 0, which);
      return wide_value(instr.operands.at(which), slot, width(instr.loops));
    }
    case Kind::Running: {
      Value* term = wide_value(instr.operands[0], slot, width(instr.loops));
      return running_[slot.vector] = combine(instr, running_[slot.vector], term);
    }
    case Kind::Load: {
      Access source = access(instr.number, instr.dtype, instr.index, slot);
      if (const LoopSet run = instr.loops & loops_by_lane_;
          run != 0 && source.width == 1 && kernel_.stride(instr.index, std::countr_zero(run)) == 1) {
        // Equal loads become one, so four turns share a register.
        const std::int64_t lane = tiles_[std::countr_zero(run)].offset % lower::kTurnsInARegister;
        source.pointer = element_pointer(b_, instr.dtype, source.pointer, b_.getInt64(-lane));
        source.width = source.active = lower::kTurnsInARegister;
        source.stride = 1;
        return b_.CreateExtractElement(emit_load(b_, source), lane);
      }
      if (instr.may_overread && source.offsets == nullptr && source.stride == 1) {
        source.active = source.width;
        source.mask = nullptr;
      }
      return emit_load(b_, source);
    }
    default: {
      llvm::SmallVector<Value*, 3> operands;
      for (const InstrId operand : instr.operands) operands.push_back(wide_value(operand, slot, width(instr.loops)));
      return emit_scalar_op(b_, target_, instr.op, kernel_.body[instr.operands.back()].dtype, instr.dtype, operands);
    }
  }
}

Value* BodyEmitter::position(const Tile& tile, std::int64_t step, bool is_row) {
  Value* index = b_.getInt64(tile.offset + step);
  if (tile.base != nullptr) index = b_.CreateNSWAdd(tile.base, index);
  if (!is_row || tile.end == nullptr || step == 0) return index;
  return b_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, index, b_.CreateNSWSub(tile.end, b_.getInt64(1)));
}

Value* BodyEmitter::counter(const Instr& instr, Slot slot) {
  const Tile& tile = tiles_[instr.number];
  const std::int64_t lanes = width(instr.loops);
  Value* first = position(tile, slot.row + slot.vector * lanes, (instr.loops & row_loops_) != 0);
  if (lanes == 1) return first;
  return b_.CreateAdd(widen(b_, first, lanes), b_.CreateStepVector(type_of(b_, ir::DType::Int64, lanes)));
}

Value* BodyEmitter::divide(const Instr& instr, Value* dividend) {
  // x86 has no vector multiplication that divides 64-bit lanes.
  llvm::Type* type = dividend->getType();
  if (type->isVectorTy() && !parameters_.sizes_vary() &&
      kernel_.highest(instr.index) <= std::numeric_limits<std::int32_t>::max()) {
    dividend = b_.CreateTrunc(dividend, type->getWithNewBitWidth(32));
  }
  Value* divisor =
      b_.CreateTrunc(widen(b_, parameters_.value_of(instr.divisor), width_of(dividend)), dividend->getType());
  return b_.CreateZExt(
      instr.kind == Kind::Quotient ? b_.CreateUDiv(dividend, divisor) : b_.CreateURem(dividend, divisor), type);
}

Value* BodyEmitter::index_value(const Affine& index, Slot slot) {
  const std::int64_t lanes = width(kernel_.loops_of(index));
  Value* sum = widen(b_, parameters_.value_of(index.constant), lanes);
  for (const auto& term : index.terms) {
    Value* factor = value(term.instr, slot);
    sum = b_.CreateAdd(
        sum,
        widen(b_, b_.CreateMul(factor, widen(b_, parameters_.value_of(term.coefficient), width_of(factor))), lanes));
  }
  return sum;
}

/// The index at the tile's first lane. What is known now goes to `constant`, so that the registers of a tile share one
/// pointer and differ in their displacements.
Value* BodyEmitter::first_lane(const Affine& index, std::int64_t row, std::int64_t& constant) {
  Value* sum = nullptr;
  const auto add = [&](Value* term) { sum = sum == nullptr ? term : b_.CreateNSWAdd(sum, term); };
  const auto add_multiple = [&](ir::Size size, std::int64_t times) {
    if (size.is_constant()) {
      constant += size.fixed() * times;
    } else if (times != 0) {
      add(b_.CreateNSWMul(parameters_.value_of(size), b_.getInt64(times)));
    }
  };
  add_multiple(index.constant, 1);
  for (const auto& term : index.terms) {
    const Instr& instr = kernel_.body[term.instr];
    Value* factor = nullptr;
    const bool is_row = (instr.loops & row_loops_) != 0;
    if (instr.kind == Kind::Counter && !(is_row && tiles_[instr.number].end != nullptr)) {
      factor = tiles_[instr.number].base;
      add_multiple(term.coefficient, tiles_[instr.number].offset + (is_row ? row : 0));
    } else if ((instr.loops & lane_loops_) != 0) {
      std::int64_t known = 0;
      Value* dividend = first_lane(instr.index, row, known);
      factor = divide(instr, b_.CreateAdd(dividend, b_.getInt64(known)));
    } else {
      factor = value(term.instr, {row, 0});
    }
    if (factor != nullptr) add(b_.CreateNSWMul(factor, parameters_.value_of(term.coefficient)));
  }
  return sum == nullptr ? b_.getInt64(0) : sum;
}

Access BodyEmitter::access(std::int64_t parameter, ir::DType dtype, const Affine& index, Slot slot) {
  const LoopSet loops = kernel_.loops_of(index);
  Access result{dtype, parameters_.buffer(parameter), width(loops), active_lanes(loops, slot)};
  result.mask = lane_mask(loops, slot);
  result.can_mask = target_.masks_memory();
  const auto stride = kernel_.stride(index, lane_loop(loops));
  if (!stride) {
    result.offsets = index_value(index, slot);
    return result;
  }
  result.stride = *stride;
  std::int64_t constant = slot.vector * result.width * *stride;
  // The term that changes most often comes last, so that the pointer before it leaves the innermost loop.
  Affine outer = index;
  Affine inner;
  const auto innermost = std::ranges::max_element(
      outer.terms, {}, [&](const auto& term) { return depth_of(kernel_.body[term.instr].loops); });
  if (innermost != outer.terms.end()) {
    inner.terms = {*innermost};
    outer.terms.erase(innermost);
  }
  result.pointer = element_pointer(b_, dtype, result.pointer, first_lane(outer, slot.row, constant));
  result.pointer = element_pointer(b_, dtype, result.pointer, first_lane(inner, slot.row, constant));
  result.pointer = element_pointer(b_, dtype, result.pointer, b_.getInt64(constant));
  return result;
}

}  // namespace kiln::codegen
