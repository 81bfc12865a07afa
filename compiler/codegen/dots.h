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

}  // namespace kiln::codegen
