#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsAArch64.h>

#include "compiler/codegen/dots.h"

namespace kiln::codegen {
namespace {

llvm::Value* add_signed_bytes(Builder& b, const ir::Target& target, llvm::Value* weights, const DotPart& dot) {
  llvm::Type* bytes = type_of(b, ir::DType::Int8, 16);
  llvm::Type* shorts = type_of(b, ir::DType::Int16, 8);
  llvm::Type* sums = dot.sum->getType();
  weights = b.CreateBitCast(weights, bytes);
  llvm::Value* factor = b.CreateBitCast(dot.factor, bytes);
  if (target.features.find("+dotprod") != std::string::npos)
    return b.CreateIntrinsic(llvm::Intrinsic::aarch64_neon_sdot, {sums, bytes}, {dot.sum, weights, factor});

  const auto products = [&](unsigned first) {
    const auto half = [&](llvm::Value* x) { return b.CreateShuffleVector(x, llvm::createSequentialMask(first, 8, 0)); };
    return b.CreateIntrinsic(llvm::Intrinsic::aarch64_neon_smull, {shorts}, {half(weights), half(factor)});
  };
  // Two products fit 16 bits, since a byte of the factor is never -128.
  llvm::Value* pairs = b.CreateIntrinsic(llvm::Intrinsic::aarch64_neon_addp, {shorts}, {products(0), products(8)});
  return b.CreateAdd(dot.sum, b.CreateIntrinsic(llvm::Intrinsic::aarch64_neon_saddlp, {sums, shorts}, {pairs}));
}

}  // namespace

llvm::Value* emit_arm_dot(Builder& b, const ir::Target& target, const DotPart& dot) {
  llvm::Type* sums = dot.sum->getType();
  const auto instruction = [&](llvm::Intrinsic::ID which, llvm::Type* factors) {
    return b.CreateIntrinsic(which, {sums, factors},
                             {dot.sum, b.CreateBitCast(dot.words, factors), b.CreateBitCast(dot.factor, factors)});
  };
  switch (dot.op) {
    case ir::ScalarOp::DotPairs:
      return instruction(llvm::Intrinsic::aarch64_neon_bfdot, llvm::FixedVectorType::get(b.getBFloatTy(), 8));
    case ir::ScalarOp::DotBytes:
      return instruction(llvm::Intrinsic::aarch64_neon_usdot, type_of(b, ir::DType::Int8, 16));
    default:
      return add_signed_bytes(b, target, bytes_of_weights(b, dot), dot);
  }
}

}  // namespace kiln::codegen
