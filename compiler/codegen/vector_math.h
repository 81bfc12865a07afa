#pragma once

#include "compiler/codegen/arithmetic.h"

namespace kiln::codegen {

/// A function of the math library, of scalars or vectors. In float32, exp, log, tanh and erf are written inline. The
/// rest call the SLEEF that LibTorch carries, or the C library for each lane where that cannot be found.
llvm::Value* emit_math(Builder& builder, const ir::Target& target, ir::ScalarOp op,
                       std::span<llvm::Value* const> operands);

}  // namespace kiln::codegen
