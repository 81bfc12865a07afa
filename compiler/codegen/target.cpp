#include "compiler/codegen/target.h"

#include <kiln/error.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

namespace kiln::codegen {
namespace {

struct InstructionSet {
  std::string_view name;
  std::string_view architecture;
  std::int64_t vector_bytes;
  std::int64_t vector_registers;
};

constexpr auto kInstructionSets = std::to_array<InstructionSet>({
    {"baseline", "x86-64", 16, 16},
    {"avx2", "x86-64-v3", 32, 16},
    {"avx512", "x86-64-v4", 64, 32},
});

/// AVX-512's vectors and tiles on whatever instructions the CPU has, so that any machine can test those schedules.
constexpr std::string_view kEmulated = "avx512-emulated";

std::size_t best_supported() {
  const auto features = llvm::sys::getHostCPUFeatures();
  const auto has = [&](std::initializer_list<const char*> names) {
    return std::ranges::all_of(names, [&](const char* name) { return features.lookup(name); });
  };
  if (!has({"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"})) return 0;
  return has({"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}) ? 2 : 1;
}

std::int64_t cache_bytes(int name, std::int64_t fallback) {
  const std::int64_t bytes = sysconf(name);
  return bytes > 0 ? bytes : fallback;
}

}  // namespace

ir::Target host_target() {
  // Asking the CPU traps to the hypervisor on a virtual machine, so it is asked once.
  static const std::size_t supported = best_supported();
  static const ir::Target host{.l1_bytes = cache_bytes(_SC_LEVEL1_DCACHE_SIZE, ir::Target().l1_bytes),
                               .l2_bytes = cache_bytes(_SC_LEVEL2_CACHE_SIZE, ir::Target().l2_bytes),
                               .tune_for = llvm::sys::getHostCPUName().str()};

  const char* variable = std::getenv("KILN_CPU");
  const std::string_view cap = variable == nullptr ? "" : variable;
  const auto* named =
      std::ranges::find(kInstructionSets, cap.empty() || cap == kEmulated ? "avx512" : cap, &InstructionSet::name);
  if (named == kInstructionSets.end()) {
    throw Error("KILN_CPU is \"" + std::string(cap) + "\"; set it to avx512, avx2 or baseline, or unset it");
  }
  const InstructionSet& usable = *std::min(named, &kInstructionSets.at(supported));
  const InstructionSet& shapes = cap == kEmulated ? *named : usable;
  ir::Target target = host;
  target.architecture = usable.architecture;
  target.vector_bytes = shapes.vector_bytes;
  target.vector_registers = shapes.vector_registers;
  return target;
}

std::int64_t register_bytes(const ir::Target& target) {
  return std::ranges::find(kInstructionSets, target.architecture, &InstructionSet::architecture)->vector_bytes;
}

}  // namespace kiln::codegen
