#pragma once

#include <memory>
#include <string>

#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace llvm {
class MemoryBuffer;
}  // namespace llvm

namespace kiln::codegen {

/// Turns kernels into object files, or into assembly text. One is for one thread at a time, and is worth keeping:
/// setting up LLVM's passes takes as long as running them on a small kernel.
class ObjectCompiler {
 public:
  explicit ObjectCompiler(bool as_text = false);
  ~ObjectCompiler();
  ObjectCompiler(const ObjectCompiler&) = delete;
  ObjectCompiler& operator=(const ObjectCompiler&) = delete;

  std::unique_ptr<llvm::MemoryBuffer> compile(const lower::Kernel& kernel, const ir::Target& target,
                                              const std::string& name);

 private:
  struct Pipeline;
  std::unique_ptr<Pipeline> pipeline_;
};

/// Registers LLVM's x86 back end, once.
void initialize_llvm();

}  // namespace kiln::codegen
