#include "compiler/codegen/target.h"

#include <kiln/error.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ranges>
#include <string>
#include <vector>

namespace kiln::codegen {
namespace {

struct InstructionSet {
  std::string_view name;
  /// LLVM's names for what a CPU must have, beside what the row `base` needs.
  std::string_view needs;
  std::size_t base;
  std::string_view architecture;
  std::string_view features;
  std::int64_t vector_bytes;
  std::int64_t vector_registers;
  bool dots_bytes = false;
  bool dots_pairs = false;
};

// Every CPU with AVX2 has `prfchw`, or passes over it.
constexpr auto kInstructionSets = std::to_array<InstructionSet>({
    {"baseline", "", 0, "x86-64", "", 16, 16},
    {"avx2", "avx2 fma bmi bmi2 f16c lzcnt movbe", 0, "x86-64-v3", "+prfchw", 32, 16},
    {"avx2-vnni", "avxvnni", 1, "x86-64-v3", "+prfchw,+avxvnni", 32, 16, true},
    {"avx512", "avx512f avx512bw avx512cd avx512dq avx512vl", 1, "x86-64-v4", "+prfchw", 64, 32},
    {"avx512-vnni", "avx512vnni", 3, "x86-64-v4", "+prfchw,+avx512vnni", 64, 32, true},
    {"avx512-bf16", "avx512bf16", 4, "x86-64-v4", "+prfchw,+avx512vnni,+avx512bf16", 64, 32, true, true},
});

/// AVX-512's vectors and tiles on whatever instructions the CPU has, so that any machine can test those schedules.
constexpr std::string_view kEmulated = "avx512-emulated";

std::vector<bool> find_supported() {
  const auto features = llvm::sys::getHostCPUFeatures();
  std::vector<bool> supported;
  for (const InstructionSet& row : kInstructionSets) {
    bool has_all = supported.empty() || supported[row.base];
    for (const llvm::StringRef name : llvm::split(row.needs, ' ')) has_all &= name.empty() || features.lookup(name);
    supported.push_back(has_all);
  }
  return supported;
}

std::size_t row_named(std::string_view name) {
  const auto* row = std::ranges::find(kInstructionSets, name, &InstructionSet::name);
  if (row != kInstructionSets.end()) return row - kInstructionSets.begin();
  std::string names;
  for (const InstructionSet& one : std::views::reverse(kInstructionSets)) names += std::string(one.name) + ", ";
  throw Error("KILN_CPU is \"" + std::string(name) + "\"; set it to one of " + names + "or unset it");
}

std::int64_t cache_bytes(int name, std::int64_t fallback) {
  const std::int64_t bytes = sysconf(name);
  return bytes > 0 ? bytes : fallback;
}

}  // namespace

ir::Target target_named(std::string_view name) {
  static const ir::Target host{.l1_bytes = cache_bytes(_SC_LEVEL1_DCACHE_SIZE, ir::Target().l1_bytes),
                               .l2_bytes = cache_bytes(_SC_LEVEL2_CACHE_SIZE, ir::Target().l2_bytes),
                               .tune_for = llvm::sys::getHostCPUName().str()};
  const InstructionSet& row = kInstructionSets.at(row_named(name));
  ir::Target target = host;
  target.architecture = row.architecture;
  target.features = row.features;
  target.vector_bytes = row.vector_bytes;
  target.vector_registers = row.vector_registers;
  target.dots_bytes = row.dots_bytes;
  target.dots_pairs = row.dots_pairs;
  return target;
}

ir::Target host_target() {
  // Asking the CPU traps to the hypervisor on a virtual machine, so it is asked once.
  static const std::vector<bool> supported = find_supported();
  const char* variable = std::getenv("KILN_CPU");
  const std::string_view cap = variable == nullptr ? "" : variable;
  std::size_t row = cap.empty() || cap == kEmulated ? kInstructionSets.size() - 1 : row_named(cap);
  while (!supported[row]) --row;
  ir::Target target = target_named(kInstructionSets.at(row).name);
  if (cap == kEmulated) {
    target.vector_bytes = kInstructionSets.back().vector_bytes;
    target.vector_registers = kInstructionSets.back().vector_registers;
  }
  return target;
}

std::int64_t register_bytes(const ir::Target& target) {
  return std::ranges::find(kInstructionSets, target.architecture, &InstructionSet::architecture)->vector_bytes;
}

}  // namespace kiln::codegen
