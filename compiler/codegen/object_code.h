#pragma once

#include <llvm/IR/LegacyPassManager.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Target/TargetMachine.h>

#include <memory>
#include <string>

#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace kiln::codegen {

/// Turns kernels into object files, or into assembly text. One is for one thread at a time, and is worth keeping:
/// setting up LLVM's passes takes as long as running them on a small kernel.
class ObjectCompiler {
 public:
  /// LLVM must have the family's back end. `initialize_llvm` registers only this CPU's.
  explicit ObjectCompiler(ir::Family family, bool as_text = false);

  std::unique_ptr<llvm::MemoryBuffer> compile(const lower::Kernel& kernel, const ir::Target& target,
                                              const std::string& name);

 private:
  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::SmallString<0> code_;
  llvm::raw_svector_ostream stream_{code_};
  llvm::legacy::PassManager passes_;
};

/// Registers LLVM's back end for this CPU, once.
void initialize_llvm();

}  // namespace kiln::codegen
