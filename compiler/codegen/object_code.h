#pragma once

#include <memory>
#include <string>

#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace llvm {
class MemoryBuffer;
class TargetMachine;
}  // namespace llvm

namespace kiln::codegen {

/// Turns kernels into object files. One is for one thread at a time.
class ObjectCompiler {
 public:
  explicit ObjectCompiler(ir::Target target);
  ~ObjectCompiler();
  ObjectCompiler(const ObjectCompiler&) = delete;
  ObjectCompiler& operator=(const ObjectCompiler&) = delete;

  std::unique_ptr<llvm::MemoryBuffer> compile(const lower::Kernel& kernel, const std::string& name);
  std::string assembly(const lower::Kernel& kernel, const std::string& name);

 private:
  std::string generate(const lower::Kernel& kernel, const std::string& name, bool as_text);

  ir::Target target_;
  std::unique_ptr<llvm::TargetMachine> machine_;
};

/// Registers LLVM's x86 back end, once.
void initialize_llvm();

}  // namespace kiln::codegen
