#pragma once

#include <string>

#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace llvm {
class Module;
}

namespace kiln::codegen {

/// Adds the kernel to `module` as a `KernelFunction`.
void emit_kernel(llvm::Module& module, const std::string& name, const lower::Kernel& kernel, const ir::Target& target);

}  // namespace kiln::codegen
