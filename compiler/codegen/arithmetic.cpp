#include "compiler/codegen/arithmetic.h"

#include <map>

#include "compiler/codegen/dots.h"
#include "compiler/codegen/halves.h"
#include "compiler/codegen/vector_math.h"
#include "compiler/ir/internal_error.h"

namespace kiln::codegen {
namespace {

using ir::DType;
using ir::ScalarOp;
using llvm::Value;

Value* emit_cast(Builder& b, const ir::Target& target, DType from, DType to, Value* x) {
  llvm::Type* type = type_of(b, to, width_of(x));
  Value* zero = llvm::Constant::getNullValue(x->getType());
  if (to == DType::Bool) return is_float(from) ? b.CreateFCmpUNE(x, zero) : b.CreateICmpNE(x, zero);
  if (!is_float(from)) {
    if (!is_float(to)) return b.CreateIntCast(x, type, is_signed_integer(from));
    return is_signed_integer(from) ? b.CreateSIToFP(x, type) : b.CreateUIToFP(x, type);
  }
  if (is_float(to)) return b.CreateFPCast(x, type);

  // As the CPU and so ATen do: convert to 32 or 64 bits, and truncate. What does not fit becomes the nearest integer on
  // Arm, and the lowest on x86.
  if (target.family == ir::Family::Arm) {
    llvm::Type* through =
        type_of(b, to == DType::Int64 || to == DType::UInt8 ? DType::Int64 : DType::Int32, width_of(x));
    return b.CreateTrunc(b.CreateIntrinsic(llvm::Intrinsic::fptosi_sat, {through, x->getType()}, {x}), type);
  }
  const bool wide = to == DType::Int64 || (to == DType::UInt8 && from == DType::Float64);
  const DType through = wide ? DType::Int64 : DType::Int32;
  Value* size = b.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  Value* fits = b.CreateFCmpOLT(size, llvm::ConstantFP::get(x->getType(), wide ? 0x1p63 : 0x1p31));
  Value* lowest = widen(b, identity_of(b, ScalarOp::Max, through), width_of(x));
  return b.CreateTrunc(b.CreateSelect(fits, b.CreateFPToSI(x, lowest->getType()), lowest), type);
}

Value* emit_float_op(Builder& b, ScalarOp op, std::span<Value* const> operands) {
  Value* x = operands.front();
  Value* y = operands.size() > 1 ? operands[1] : nullptr;
  namespace id = llvm::Intrinsic;
  static const std::map<ScalarOp, id::ID> intrinsics{
      {ScalarOp::MulAdd, id::fmuladd}, {ScalarOp::Abs, id::fabs},        {ScalarOp::CopySign, id::copysign},
      {ScalarOp::Sqrt, id::sqrt},      {ScalarOp::Floor, id::floor},     {ScalarOp::Ceil, id::ceil},
      {ScalarOp::Trunc, id::trunc},    {ScalarOp::Round, id::nearbyint},
  };
  if (const auto row = intrinsics.find(op); row != intrinsics.end())
    return b.CreateIntrinsic(row->second, {x->getType()}, llvm::ArrayRef(operands.data(), operands.size()));
  const auto unless_nan = [&](Value* chosen) { return b.CreateSelect(b.CreateFCmpUNO(y, y), y, chosen); };
  switch (op) {
    case ScalarOp::Add:
      return b.CreateFAdd(x, y);
    case ScalarOp::Sub:
      return b.CreateFSub(x, y);
    case ScalarOp::Mul:
      return b.CreateFMul(x, y);
    case ScalarOp::Div:
      return b.CreateFDiv(x, y);
    case ScalarOp::Min:
      return unless_nan(b.CreateSelect(b.CreateFCmpOLT(y, x), y, x));
    case ScalarOp::Max:
      return unless_nan(b.CreateSelect(b.CreateFCmpOLT(x, y), y, x));
    case ScalarOp::Larger:
      return b.CreateSelect(b.CreateFCmpOLT(x, y), y, x);
    case ScalarOp::Neg:
      return b.CreateFNeg(x);
    case ScalarOp::Equal:
      return b.CreateFCmpOEQ(x, y);
    case ScalarOp::NotEqual:
      return b.CreateFCmpUNE(x, y);
    case ScalarOp::Less:
      return b.CreateFCmpOLT(x, y);
    case ScalarOp::LessEqual:
      return b.CreateFCmpOLE(x, y);
    default:
      throw ir::InternalError(std::string(ir::traits(op).name) + " of floats");
  }
}

/// x86 traps on a divisor of 0, and on the lowest integer over -1, so neither reaches the instruction.
Value* emit_integer_division(Builder& b, ScalarOp op, bool is_signed, Value* x, Value* y) {
  Value* one = llvm::ConstantInt::get(x->getType(), 1);
  Value* is_zero = b.CreateIsNull(y);
  if (!is_signed) {
    Value* divisor = b.CreateSelect(is_zero, one, y);
    return op == ScalarOp::Div ? b.CreateUDiv(x, divisor) : b.CreateURem(x, divisor);
  }
  Value* negates = b.CreateICmpEQ(y, llvm::Constant::getAllOnesValue(x->getType()));
  Value* divisor = b.CreateSelect(b.CreateOr(is_zero, negates), one, y);
  return op == ScalarOp::Div ? b.CreateSelect(negates, b.CreateNeg(x), b.CreateSDiv(x, divisor))
                             : b.CreateSRem(x, divisor);
}

Value* emit_shift(Builder& b, ScalarOp op, bool is_signed, Value* x, Value* count) {
  const unsigned bits = x->getType()->getScalarSizeInBits();
  Value* most = llvm::ConstantInt::get(x->getType(), bits - 1);
  Value* too_far = b.CreateICmpUGT(count, most);
  count = b.CreateSelect(too_far, most, count);
  if (op == ScalarOp::ShiftRight && is_signed) return b.CreateAShr(x, count);
  Value* shifted = op == ScalarOp::ShiftLeft ? b.CreateShl(x, count) : b.CreateLShr(x, count);
  return b.CreateSelect(too_far, llvm::Constant::getNullValue(x->getType()), shifted);
}

Value* emit_integer_op(Builder& b, ScalarOp op, DType dtype, std::span<Value* const> operands) {
  Value* x = operands.front();
  Value* y = operands.size() > 1 ? operands[1] : nullptr;
  const bool is_signed = is_signed_integer(dtype);
  const auto less = [&](Value* left, Value* right) {
    return is_signed ? b.CreateICmpSLT(left, right) : b.CreateICmpULT(left, right);
  };
  const auto add = [&](Value* left, Value* right) {
    return dtype == DType::Bool ? b.CreateOr(left, right) : b.CreateAdd(left, right);
  };
  switch (op) {
    case ScalarOp::Add:
      return add(x, y);
    case ScalarOp::Sub:
      return b.CreateSub(x, y);
    case ScalarOp::Mul:
      return b.CreateMul(x, y);
    case ScalarOp::Div:
    case ScalarOp::Rem:
      return emit_integer_division(b, op, is_signed, x, y);
    case ScalarOp::MulAdd:
      return add(b.CreateMul(x, y), operands[2]);
    case ScalarOp::Min:
      return b.CreateSelect(less(y, x), y, x);
    case ScalarOp::Max:
    case ScalarOp::Larger:
      return b.CreateSelect(less(x, y), y, x);
    case ScalarOp::Neg:
      return b.CreateNeg(x);
    case ScalarOp::Abs:
      return is_signed ? b.CreateBinaryIntrinsic(llvm::Intrinsic::abs, x, b.getFalse()) : x;
    case ScalarOp::Floor:
    case ScalarOp::Ceil:
    case ScalarOp::Trunc:
    case ScalarOp::Round:
      return x;
    case ScalarOp::Equal:
      return b.CreateICmpEQ(x, y);
    case ScalarOp::NotEqual:
      return b.CreateICmpNE(x, y);
    case ScalarOp::Less:
      return less(x, y);
    case ScalarOp::LessEqual:
      return b.CreateNot(less(y, x));
    case ScalarOp::And:
      return b.CreateAnd(x, y);
    case ScalarOp::Or:
      return b.CreateOr(x, y);
    case ScalarOp::Xor:
      return b.CreateXor(x, y);
    case ScalarOp::Not:
      return b.CreateNot(x);
    case ScalarOp::ShiftLeft:
    case ScalarOp::ShiftRight:
      return emit_shift(b, op, is_signed, x, y);
    default:
      throw ir::InternalError(std::string(ir::traits(op).name) + " of integers");
  }
}

}  // namespace

llvm::Type* type_of(Builder& builder, DType dtype, std::int64_t width) {
  llvm::Type* element = builder.getIntNTy(dtype == DType::Bool ? 1 : 8 * size_of(dtype));
  if (is_float(dtype)) element = dtype == DType::Float32 ? builder.getFloatTy() : builder.getDoubleTy();
  return width == 1 ? element : llvm::FixedVectorType::get(element, width);
}

llvm::Constant* constant_of(Builder& builder, DType dtype, const ir::Number& value) {
  llvm::Type* type = type_of(builder, dtype);
  if (is_float(dtype)) return llvm::ConstantFP::get(type, std::get<double>(value));
  return llvm::ConstantInt::get(type, llvm::APInt(64, std::get<std::int64_t>(value)).trunc(type->getIntegerBitWidth()));
}

std::int64_t width_of(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector == nullptr ? 1 : vector->getNumElements();
}

Value* widen(Builder& builder, Value* value, std::int64_t width) {
  return width_of(value) == width ? value : builder.CreateVectorSplat(width, value);
}

llvm::Constant* identity_of(Builder& builder, ScalarOp op, DType dtype) {
  llvm::Type* type = type_of(builder, dtype);
  const bool is_max = op == ScalarOp::Max || op == ScalarOp::Larger;
  if (is_float(dtype)) {
    if (is_max || op == ScalarOp::Min) return llvm::ConstantFP::getInfinity(type, is_max);
    return llvm::ConstantFP::get(type, op == ScalarOp::Mul ? 1 : 0);
  }
  const unsigned bits = type->getIntegerBitWidth();
  if (is_signed_integer(dtype) && (is_max || op == ScalarOp::Min)) {
    return llvm::ConstantInt::get(type,
                                  is_max ? llvm::APInt::getSignedMinValue(bits) : llvm::APInt::getSignedMaxValue(bits));
  }
  if (op == ScalarOp::Min || op == ScalarOp::And) return llvm::Constant::getAllOnesValue(type);
  return llvm::ConstantInt::get(type, op == ScalarOp::Mul ? 1 : 0);
}

Value* emit_scalar_op(Builder& builder, const ir::Target& target, ScalarOp op, DType from, DType to,
                      std::span<Value* const> operands) {
  if (is_half(from)) return widen_half(builder, target, from, operands[0]);
  if (is_half(to)) return round_to_half(builder, target, to, operands[0]);
  if (op == ScalarOp::Cast) return emit_cast(builder, target, from, to, operands[0]);
  if (op == ScalarOp::Bits) return builder.CreateBitCast(operands[0], type_of(builder, to, width_of(operands[0])));
  if (ir::traits(op).products > 0) {
    Value* sum = llvm::Constant::getNullValue(type_of(builder, to, width_of(operands[0])));
    for (std::size_t part = 0; part + 1 < operands.size(); ++part)
      sum = emit_dot(builder, target, {op, part, operands[part], operands.back(), sum});
    return sum;
  }
  if (op == ScalarOp::Select) return builder.CreateSelect(operands[0], operands[1], operands[2]);
  if (ir::traits(op).library) return emit_math(builder, target, op, operands);
  // Arm has one instruction that keeps a NaN. Like ATen's kernels there, it puts -0 below 0.
  if (target.family == ir::Family::Arm && is_float(from) && (op == ScalarOp::Min || op == ScalarOp::Max))
    return op == ScalarOp::Min ? builder.CreateMinimum(operands[0], operands[1])
                               : builder.CreateMaximum(operands[0], operands[1]);
  return is_float(from) ? emit_float_op(builder, op, operands) : emit_integer_op(builder, op, from, operands);
}

}  // namespace kiln::codegen
