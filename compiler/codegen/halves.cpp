#include "compiler/codegen/halves.h"

namespace kiln::codegen {
namespace {

using llvm::Value;

/// Otherwise LLVM would call a library for each lane.
bool converts_float16(const ir::Target& target) { return !target.is_bare_sse2(); }

llvm::Type* lanes_of(llvm::Type* element, Value* like) { return like->getType()->getWithNewType(element); }
Value* number(Value* like, std::uint64_t value) { return llvm::ConstantInt::get(like->getType(), value); }

/// Drops the low `count` bits, and rounds to the even one of two neighbours.
Value* shift_rounding(Builder& b, Value* bits, unsigned count) {
  Value* is_odd = b.CreateAnd(b.CreateLShr(bits, count), 1);
  return b.CreateLShr(b.CreateAdd(b.CreateAdd(bits, number(bits, (1U << (count - 1)) - 1)), is_odd), count);
}

Value* float16_bits(Builder& b, Value* x, Value* bits) {
  constexpr std::uint32_t kExponentGap = (127 - 15) << 23;
  Value* size = b.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  const auto is_below = [&](double limit) { return b.CreateFCmpOLT(size, llvm::ConstantFP::get(x->getType(), limit)); };
  Value* normal = shift_rounding(b, b.CreateSub(b.CreateAnd(bits, INT32_MAX), number(bits, kExponentGap)), 13);
  // The last place of a half is that of the least float16, so this sum does the rounding.
  Value* above_half = b.CreateBitCast(b.CreateFAdd(size, llvm::ConstantFP::get(x->getType(), 0.5)), bits->getType());
  Value* finite = b.CreateSelect(is_below(0x1p-14), b.CreateAnd(above_half, 0x7ff), normal);
  Value* other = b.CreateSelect(b.CreateFCmpUNO(x, x), number(bits, 0x7e00), number(bits, 0x7c00));
  return b.CreateOr(b.CreateSelect(is_below(0x1p16), finite, other), b.CreateAnd(b.CreateLShr(bits, 16), 0x8000));
}

}  // namespace

Value* widen_half(Builder& builder, const ir::Target& target, ir::DType from, Value* half) {
  llvm::Type* floats = lanes_of(builder.getFloatTy(), half);
  if (from == ir::DType::Float16 && converts_float16(target))
    return builder.CreateFPExt(builder.CreateBitCast(half, lanes_of(builder.getHalfTy(), half)), floats);
  Value* bits = builder.CreateZExt(half, lanes_of(builder.getInt32Ty(), half));
  if (from == ir::DType::BFloat16) return builder.CreateBitCast(builder.CreateShl(bits, 16), floats);

  Value* size = builder.CreateAnd(bits, 0x7fff);
  Value* is_special = builder.CreateICmpSGE(size, number(size, 0x7c00));
  Value* exponent_gap =
      builder.CreateSelect(is_special, number(size, (255 - 31) << 23), number(size, (127 - 15) << 23));
  Value* denormal = builder.CreateFMul(builder.CreateSIToFP(size, floats), llvm::ConstantFP::get(floats, 0x1p-24));
  Value* wide = builder.CreateSelect(builder.CreateICmpSLT(size, number(size, 0x400)),
                                     builder.CreateBitCast(denormal, size->getType()),
                                     builder.CreateAdd(builder.CreateShl(size, 13), exponent_gap));
  return builder.CreateBitCast(builder.CreateOr(wide, builder.CreateShl(builder.CreateXor(bits, size), 16)), floats);
}

Value* round_to_half(Builder& builder, const ir::Target& target, ir::DType to, Value* x) {
  llvm::Type* halves = lanes_of(builder.getInt16Ty(), x);
  if (to == ir::DType::Float16 && converts_float16(target))
    return builder.CreateBitCast(builder.CreateFPTrunc(x, lanes_of(builder.getHalfTy(), x)), halves);
  Value* bits = builder.CreateBitCast(x, lanes_of(builder.getInt32Ty(), x));
  if (to == ir::DType::Float16) return builder.CreateTrunc(float16_bits(builder, x, bits), halves);
  // The CPU's own conversion would take denormal numbers for 0.
  Value* quiet_nan = builder.CreateOr(builder.CreateLShr(bits, 16), 0x40);
  return builder.CreateTrunc(
      builder.CreateSelect(builder.CreateFCmpUNO(x, x), quiet_nan, shift_rounding(builder, bits, 16)), halves);
}

}  // namespace kiln::codegen
