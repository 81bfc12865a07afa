#include "compiler/codegen/dots.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsX86.h>

#include "compiler/codegen/target.h"

namespace kiln::codegen {
namespace {

using ir::ScalarOp;
using llvm::Value;
namespace id = llvm::Intrinsic;

/// Casts the bits of each argument to the type that the instruction takes.
Value* instruction(Builder& b, id::ID which, std::initializer_list<Value*> arguments) {
  llvm::Function* function = id::getOrInsertDeclaration(b.GetInsertBlock()->getModule(), which);
  llvm::SmallVector<Value*, 3> typed;
  for (Value* argument : arguments)
    typed.push_back(b.CreateBitCast(argument, function->getArg(typed.size())->getType()));
  return b.CreateCall(function, typed);
}

Value* as_lanes_of(Builder& b, ir::DType dtype, Value* words) {
  return b.CreateBitCast(words, type_of(b, dtype, width_of(words) * 4 / size_of(dtype)));
}

/// Field number `index` of each lane of `x`, whose fields are bytes.
Value* byte_of(Builder& b, Value* x, unsigned index, bool is_signed) {
  const unsigned top = x->getType()->getScalarSizeInBits() - 8;
  Value* raised = b.CreateShl(x, top - 8 * index);
  return is_signed ? b.CreateAShr(raised, top) : b.CreateLShr(raised, top);
}

Value* add_pairs_of_shorts(Builder& b, std::int64_t lanes, Value* x, Value* y, Value* sum) {
  const id::ID which = lanes == 16  ? id::x86_avx512_pmaddw_d_512
                       : lanes == 8 ? id::x86_avx2_pmadd_wd
                                    : id::x86_sse2_pmadd_wd;
  return b.CreateAdd(sum, instruction(b, which, {x, y}));
}

/// For any bytes, and on any CPU.
Value* add_widened_bytes(Builder& b, Value* factor, Value* words, bool words_are_signed, Value* sum) {
  const std::int64_t lanes = width_of(sum);
  for (unsigned i = 0; i < (lanes == 1 ? 4 : 2); ++i) {
    const auto field = [&](Value* x, bool is_signed) {
      return byte_of(b, lanes == 1 ? x : as_lanes_of(b, ir::DType::Int16, x), i, is_signed);
    };
    Value* x = field(factor, true);
    Value* y = field(words, words_are_signed);
    sum = lanes == 1 ? b.CreateAdd(sum, b.CreateMul(x, y)) : add_pairs_of_shorts(b, lanes, x, y, sum);
  }
  return sum;
}

/// The instruction saturates at 16 bits, which two products cannot reach while `sizes` are at most 128.
Value* add_small_bytes(Builder& b, Value* sizes, Value* factor, Value* sum) {
  const std::int64_t lanes = width_of(sum);
  Value* shorts =
      instruction(b, lanes == 16 ? id::x86_avx512_pmaddubs_w_512 : id::x86_avx2_pmadd_ub_sw, {sizes, factor});
  return add_pairs_of_shorts(b, lanes, shorts, llvm::ConstantInt::get(shorts->getType(), 1), sum);
}

Value* add_centred_bytes(Builder& b, const DotPart& dot) {
  const std::int64_t lanes = width_of(dot.sum);
  Value* centred = b.CreateXor(dot.words, 0x80808080);
  if (lanes < 8) return add_widened_bytes(b, dot.factor, centred, /*words_are_signed=*/true, dot.sum);
  // The weights' signs move over to the other factor.
  Value* weights = as_lanes_of(b, ir::DType::Int8, centred);
  Value* factor = as_lanes_of(b, ir::DType::Int8, dot.factor);
  factor = lanes == 8 ? instruction(b, id::x86_avx2_psign_b, {factor, weights})
                      : b.CreateSelect(b.CreateIsNeg(weights), b.CreateNeg(factor), factor);
  return add_small_bytes(b, b.CreateBinaryIntrinsic(id::abs, weights, b.getFalse()), factor, dot.sum);
}

Value* add_unsigned_bytes(Builder& b, const ir::Target& target, const DotPart& dot) {
  const std::int64_t lanes = width_of(dot.sum);
  const bool is_small = dot.op == ScalarOp::DotNibbles;
  Value* weights =
      is_small ? b.CreateAnd(dot.part == 0 ? dot.words : b.CreateLShr(dot.words, 4), 0x0f0f0f0f) : dot.words;
  if (lanes >= 8 && target.dots_bytes) {
    return instruction(b, lanes == 16 ? id::x86_avx512_vpdpbusd_512 : id::x86_avx512_vpdpbusd_256,
                       {dot.sum, weights, dot.factor});
  }
  if (lanes >= 8 && is_small) return add_small_bytes(b, weights, dot.factor, dot.sum);
  return add_widened_bytes(b, dot.factor, weights, /*words_are_signed=*/false, dot.sum);
}

Value* add_pairs(Builder& b, const ir::Target& target, const DotPart& dot) {
  llvm::Type* type = dot.sum->getType();
  const auto half = [&](Value* words, std::size_t which) {
    return b.CreateBitCast(which == 0 ? b.CreateShl(words, 16) : b.CreateAnd(words, 0xffff0000), type);
  };
  const auto add = [&](Value* factor, std::size_t which, Value* sum) {
    return b.CreateIntrinsic(id::fmuladd, {type}, {factor, half(dot.words, which), sum});
  };
  if (dot.op == ScalarOp::DotWidePairs) return add(dot.factor, dot.part, dot.sum);
  if (target.dots_pairs && width_of(dot.sum) == 16)
    return instruction(b, id::x86_avx512bf16_dpbf16ps_512, {dot.sum, dot.words, dot.factor});
  return add(half(dot.factor, 0), 0, add(half(dot.factor, 1), 1, dot.sum));
}

}  // namespace

Value* emit_dot(Builder& builder, const ir::Target& target, const DotPart& dot) {
  const auto width = static_cast<unsigned>(width_of(dot.sum));
  if (const auto lanes = static_cast<unsigned>(register_bytes(target) / 4); width > lanes) {
    llvm::SmallVector<Value*> pieces;
    for (unsigned first = 0; first < width; first += lanes) {
      const auto piece = [&](Value* x) {
        return builder.CreateShuffleVector(x, llvm::createSequentialMask(first, lanes, 0));
      };
      pieces.push_back(
          emit_dot(builder, target, {dot.op, dot.part, piece(dot.factor), piece(dot.words), piece(dot.sum)}));
    }
    return llvm::concatenateVectors(builder, pieces);
  }
  if (dot.op == ScalarOp::DotPairs || dot.op == ScalarOp::DotWidePairs) return add_pairs(builder, target, dot);
  return dot.op == ScalarOp::DotCentredBytes ? add_centred_bytes(builder, dot)
                                             : add_unsigned_bytes(builder, target, dot);
}

}  // namespace kiln::codegen
