#include "compiler/codegen/dots.h"

#include <llvm/Analysis/VectorUtils.h>

namespace kiln::codegen {
namespace {

llvm::Value* add_bytes_one_by_one(Builder& b, const DotPart& dot) {
  llvm::Value* weights = bytes_of_weights(b, dot);
  llvm::Value* sum = dot.sum;
  for (unsigned i = 0; i < 4; ++i) {
    llvm::Value* weight = byte_of(b, weights, i, dot.op != ir::ScalarOp::DotBytes);
    sum = b.CreateAdd(sum, b.CreateMul(byte_of(b, dot.factor, i, /*is_signed=*/true), weight));
  }
  return sum;
}

llvm::Value* add_widened_pairs(Builder& b, const DotPart& dot) {
  llvm::Type* type = dot.sum->getType();
  const auto half = [&](llvm::Value* words, std::size_t which) {
    return b.CreateBitCast(which == 0 ? b.CreateShl(words, 16) : b.CreateAnd(words, 0xffff0000), type);
  };
  const auto add = [&](llvm::Value* factor, std::size_t which, llvm::Value* sum) {
    return b.CreateIntrinsic(llvm::Intrinsic::fmuladd, {type}, {factor, half(dot.words, which), sum});
  };
  if (dot.op == ir::ScalarOp::DotWidePairs) return add(dot.factor, dot.part, dot.sum);
  return add(half(dot.factor, 0), 0, add(half(dot.factor, 1), 1, dot.sum));
}

}  // namespace

llvm::Value* byte_of(Builder& b, llvm::Value* x, unsigned index, bool is_signed) {
  const unsigned top = x->getType()->getScalarSizeInBits() - 8;
  llvm::Value* raised = b.CreateShl(x, top - 8 * index);
  return is_signed ? b.CreateAShr(raised, top) : b.CreateLShr(raised, top);
}

llvm::Value* bytes_of_weights(Builder& b, const DotPart& dot) {
  if (dot.op == ir::ScalarOp::DotCentredBytes) return b.CreateXor(dot.words, 0x80808080);
  if (dot.op != ir::ScalarOp::DotNibbles) return dot.words;
  return b.CreateAnd(dot.part == 0 ? dot.words : b.CreateLShr(dot.words, 4), 0x0f0f0f0f);
}

llvm::Value* emit_dot(Builder& builder, const ir::Target& target, const DotPart& dot) {
  const auto width = static_cast<unsigned>(width_of(dot.sum));
  const auto lanes = static_cast<unsigned>(target.register_bytes / 4);
  if (width > lanes) {
    llvm::SmallVector<llvm::Value*> pieces;
    for (unsigned first = 0; first < width; first += lanes) {
      const auto piece = [&](llvm::Value* x) {
        return builder.CreateShuffleVector(x, llvm::createSequentialMask(first, lanes, 0));
      };
      pieces.push_back(
          emit_dot(builder, target, {dot.op, dot.part, piece(dot.factor), piece(dot.words), piece(dot.sum)}));
    }
    return llvm::concatenateVectors(builder, pieces);
  }
  const bool is_of_pairs = dot.op == ir::ScalarOp::DotPairs;
  if (dot.op == ir::ScalarOp::DotWidePairs || (is_of_pairs && (!target.dots_pairs || width < lanes)))
    return add_widened_pairs(builder, dot);
  if (width < 4) return add_bytes_one_by_one(builder, dot);
  return target.family == ir::Family::Arm ? emit_arm_dot(builder, target, dot) : emit_x86_dot(builder, target, dot);
}

}  // namespace kiln::codegen
