#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace kiln::codegen {

union Parameter {
  void* buffer;
  std::int64_t size;
};

/// Runs the tasks from `begin` up to `end`, of which there is at least one.
using KernelFunction = void (*)(const Parameter* parameters, std::int64_t begin, std::int64_t end);

/// Machine code, which is freed with the last pointer to it.
using MachineCode = std::shared_ptr<const KernelFunction>;

/// Compiles on up to `threads` threads, which have ended when it returns. Equal kernels are compiled once.
std::vector<MachineCode> compile_kernels(std::span<const lower::Kernel* const> kernels, const ir::Target& target,
                                         int threads);

}  // namespace kiln::codegen
