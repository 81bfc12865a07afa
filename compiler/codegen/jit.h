#pragma once

#include <cstdint>
#include <functional>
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

/// Does `work` on this thread. The first time, another of OpenMP's threads sets LLVM up meanwhile.
void while_llvm_starts(const ir::Target& target, int threads, const std::function<void()>& work);

/// Compiles on up to `threads` of OpenMP's threads. Equal kernels are compiled once.
std::vector<MachineCode> compile_kernels(std::span<const lower::Kernel* const> kernels, const ir::Target& target,
                                         int threads);

std::string assembly_of(const lower::Kernel& kernel, const ir::Target& target, const std::string& name);

}  // namespace kiln::codegen
