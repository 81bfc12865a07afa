#pragma once

#include <llvm/IR/IRBuilder.h>

#include <span>

#include "compiler/ir/graph.h"
#include "compiler/ir/target.h"

namespace kiln::codegen {

using Builder = llvm::IRBuilder<>;

/// The type of a value in registers, where a bool is one bit and a half is its bits. A `width` of 1 gives a scalar.
llvm::Type* type_of(Builder& builder, ir::DType dtype, std::int64_t width = 1);
llvm::Constant* constant_of(Builder& builder, ir::DType dtype, const ir::Number& value);
std::int64_t width_of(const llvm::Value* value);
/// `value` in every lane, unless it is a vector already.
llvm::Value* widen(Builder& builder, llvm::Value* value, std::int64_t width);
/// The value that `op` leaves any other as it is with.
llvm::Constant* identity_of(Builder& builder, ir::ScalarOp op, ir::DType dtype);

/// Operands have one width, and the dtype `from`. `to` is the result's.
llvm::Value* emit_scalar_op(Builder& builder, const ir::Target& target, ir::ScalarOp op, ir::DType from, ir::DType to,
                            std::span<llvm::Value* const> operands);

}  // namespace kiln::codegen
