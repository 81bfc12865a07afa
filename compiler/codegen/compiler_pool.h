#pragma once

#include <memory>

#include "compiler/codegen/object_code.h"

// The process's idle compilers. These take a lock, so a caller must make `fork` wait.
namespace kiln::codegen {

std::unique_ptr<ObjectCompiler> take_compiler();
void keep_compiler(std::unique_ptr<ObjectCompiler> compiler);

}  // namespace kiln::codegen
