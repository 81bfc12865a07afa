#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <vector>

#include "compiler/codegen/arithmetic.h"

namespace kiln::codegen {

using Carried = std::vector<llvm::Value*>;

/// An array on the stack that holds `values`, which have one type.
llvm::Value* park(Builder& builder, const Carried& values);

/// Runs `body` for each index from `begin` up to `end`, which is above it. `body` updates the carried values.
void emit_loop(Builder& builder, llvm::Value* begin, llvm::Value* end, Carried& carried,
               llvm::function_ref<void(llvm::Value*)> body);

/// The same, where `end` may be `begin`.
void emit_loop_or_skip(Builder& builder, llvm::Value* begin, llvm::Value* end, Carried& carried,
                       llvm::function_ref<void(llvm::Value*)> body);

/// `otherwise` may be empty.
void emit_branch(Builder& builder, llvm::Value* condition, llvm::function_ref<void()> then,
                 llvm::function_ref<void()> otherwise);

}  // namespace kiln::codegen
