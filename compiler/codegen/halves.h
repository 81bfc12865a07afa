#pragma once

#include "compiler/codegen/arithmetic.h"

namespace kiln::codegen {

/// From the bits of a float16 or bfloat16 to float32.
llvm::Value* widen_half(Builder& builder, const ir::Target& target, ir::DType from, llvm::Value* half);
/// The reverse. It rounds to the nearest value, and to the even one of two, as eager does.
llvm::Value* round_to_half(Builder& builder, const ir::Target& target, ir::DType to, llvm::Value* x);

}  // namespace kiln::codegen
