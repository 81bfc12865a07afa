#pragma once

#include "compiler/codegen/arithmetic.h"

namespace kiln::codegen {

/// One part of a dot: its operand number `part`, which is `factor`, by that operand's share of `words`.
struct DotPart {
  ir::ScalarOp op = ir::ScalarOp::DotBytes;
  std::size_t part = 0;
  llvm::Value* factor = nullptr;
  llvm::Value* words = nullptr;
  llvm::Value* sum = nullptr;
};

/// Gives `sum` with the part added, in the best instructions that the target has for it.
llvm::Value* emit_dot(Builder& builder, const ir::Target& target, const DotPart& dot);

// The rest is for `emit_dot` itself. These two take vectors that the family has an instruction for.
llvm::Value* emit_x86_dot(Builder& b, const ir::Target& target, const DotPart& dot);
llvm::Value* emit_arm_dot(Builder& b, const ir::Target& target, const DotPart& dot);

/// The part's weights, a byte each. They are signed, but for `DotBytes`.
llvm::Value* bytes_of_weights(Builder& b, const DotPart& dot);
/// Field number `index` of each lane of `x`, whose fields are bytes.
llvm::Value* byte_of(Builder& b, llvm::Value* x, unsigned index, bool is_signed);

}  // namespace kiln::codegen
