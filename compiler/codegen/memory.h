#pragma once

#include "compiler/codegen/arithmetic.h"

namespace kiln::codegen {

/// The elements that one register is loaded from or stored to. No other memory is written, or read past the last.
struct Access {
  ir::DType dtype = ir::DType::Float32;
  llvm::Value* pointer = nullptr;
  std::int64_t width = 1;
  /// The lanes from this one on lie past the end of a loop. They load as zero.
  std::int64_t active = 1;
  /// Lane `i` is at `pointer + i * stride`, or at `pointer + offsets[i]` where there are offsets.
  std::int64_t stride = 1;
  llvm::Value* offsets = nullptr;
  /// Where only the running kernel knows which lanes lie past the end: true for the others.
  llvm::Value* mask = nullptr;
  /// Whether the CPU has instructions that take one.
  bool can_mask = true;
};

llvm::Value* element_pointer(Builder& builder, ir::DType dtype, llvm::Value* base, llvm::Value* index);
llvm::Value* emit_load(Builder& builder, const Access& access);
void emit_store(Builder& builder, const Access& access, llvm::Value* value);

}  // namespace kiln::codegen
