#include <llvm/IR/IntrinsicsX86.h>

#include "compiler/codegen/dots.h"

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

Value* add_pairs_of_shorts(Builder& b, std::int64_t lanes, Value* x, Value* y, Value* sum) {
  const id::ID which = lanes == 16  ? id::x86_avx512_pmaddw_d_512
                       : lanes == 8 ? id::x86_avx2_pmadd_wd
                                    : id::x86_sse2_pmadd_wd;
  return b.CreateAdd(sum, instruction(b, which, {x, y}));
}

Value* add_widened_bytes(Builder& b, const DotPart& dot) {
  Value* weights = as_lanes_of(b, ir::DType::Int16, bytes_of_weights(b, dot));
  Value* factor = as_lanes_of(b, ir::DType::Int16, dot.factor);
  Value* sum = dot.sum;
  for (unsigned i = 0; i < 2; ++i) {
    sum = add_pairs_of_shorts(b, width_of(sum), byte_of(b, factor, i, /*is_signed=*/true),
                              byte_of(b, weights, i, dot.op != ScalarOp::DotBytes), sum);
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

/// The weights' signs move over to the other factor.
Value* add_bytes_by_size(Builder& b, const DotPart& dot) {
  Value* weights = as_lanes_of(b, ir::DType::Int8, bytes_of_weights(b, dot));
  Value* factor = as_lanes_of(b, ir::DType::Int8, dot.factor);
  factor = width_of(dot.sum) == 8 ? instruction(b, id::x86_avx2_psign_b, {factor, weights})
                                  : b.CreateSelect(b.CreateIsNeg(weights), b.CreateNeg(factor), factor);
  return add_small_bytes(b, b.CreateBinaryIntrinsic(id::abs, weights, b.getFalse()), factor, dot.sum);
}

}  // namespace

Value* emit_x86_dot(Builder& b, const ir::Target& target, const DotPart& dot) {
  const std::int64_t lanes = width_of(dot.sum);
  if (dot.op == ScalarOp::DotPairs)
    return instruction(b, id::x86_avx512bf16_dpbf16ps_512, {dot.sum, dot.words, dot.factor});
  if (lanes < 8) return add_widened_bytes(b, dot);
  if (dot.op == ScalarOp::DotCentredBytes || dot.op == ScalarOp::DotSignedBytes) return add_bytes_by_size(b, dot);
  if (target.byte_dot == ir::ByteDot::Unsigned) {
    return instruction(b, lanes == 16 ? id::x86_avx512_vpdpbusd_512 : id::x86_avx512_vpdpbusd_256,
                       {dot.sum, bytes_of_weights(b, dot), dot.factor});
  }
  return dot.op == ScalarOp::DotNibbles ? add_small_bytes(b, bytes_of_weights(b, dot), dot.factor, dot.sum)
                                        : add_widened_bytes(b, dot);
}

}  // namespace kiln::codegen
