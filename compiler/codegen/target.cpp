#include "compiler/codegen/target.h"

#include <kiln/error.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include "platform/cpu.h"
#include "platform/system.h"

namespace kiln::codegen {
namespace {

using enum ir::ByteDot;
using ir::Family;

struct InstructionSet {
  std::string_view name;
  /// LLVM's names for what a CPU must have, beside what the row `base` needs.
  std::string_view needs;
  std::size_t base;
  std::string_view architecture;
  std::string_view features;
  std::int64_t vector_bytes;
  std::int64_t vector_registers;
  ir::ByteDot byte_dot = Centred;
  bool dots_pairs = false;
};

// Every CPU with AVX2 has `prfchw`, or passes over it.
constexpr auto kX86Sets = std::to_array<InstructionSet>({
    {"baseline", "", 0, "x86-64", "", 16, 16},
    {"avx2", "avx2 fma bmi bmi2 f16c lzcnt movbe", 0, "x86-64-v3", "+prfchw", 32, 16},
    {"avx2-vnni", "avxvnni", 1, "x86-64-v3", "+prfchw,+avxvnni", 32, 16, Unsigned},
    {"avx512", "avx512f avx512bw avx512cd avx512dq avx512vl", 1, "x86-64-v4", "+prfchw", 64, 32},
    {"avx512-vnni", "avx512vnni", 3, "x86-64-v4", "+prfchw,+avx512vnni", 64, 32, Unsigned},
    {"avx512-bf16", "avx512bf16", 4, "x86-64-v4", "+prfchw,+avx512vnni,+avx512bf16", 64, 32, Unsigned, true},
});

constexpr auto kArmSets = std::to_array<InstructionSet>({
    {"baseline", "", 0, "generic", "+neon", 16, 32, Signed},
    {"dotprod", "dotprod", 0, "generic", "+neon,+dotprod", 16, 32, Signed},
    {"i8mm", "i8mm", 1, "generic", "+neon,+dotprod,+i8mm", 16, 32, Unsigned},
    {"bf16", "bf16", 2, "generic", "+neon,+dotprod,+i8mm,+bf16", 16, 32, Unsigned, true},
});

constexpr Family kHostFamily = platform::kIsArm ? Family::Arm : Family::X86;

std::span<const InstructionSet> sets_of(Family family) {
  if (family == Family::Arm) return kArmSets;
  return kX86Sets;
}

/// AVX-512's vectors and tiles on whatever instructions the CPU has, so that any machine can test those schedules.
constexpr std::string_view kEmulated = "avx512-emulated";

std::vector<bool> find_supported() {
  const auto features = llvm::sys::getHostCPUFeatures();
  std::vector<bool> supported;
  for (const InstructionSet& row : sets_of(kHostFamily)) {
    bool has_all = supported.empty() || supported[row.base];
    for (const llvm::StringRef name : llvm::split(row.needs, ' '))
      has_all &= name.empty() || (platform::kIsArm ? platform::has_arm_feature(name) : features.lookup(name));
    supported.push_back(has_all);
  }
  return supported;
}

std::size_t row_named(Family family, std::string_view name) {
  const std::span<const InstructionSet> sets = sets_of(family);
  const auto row = std::ranges::find(sets, name, &InstructionSet::name);
  if (row != sets.end()) return row - sets.begin();
  std::string names;
  for (const InstructionSet& one : std::views::reverse(sets)) names += std::string(one.name) + ", ";
  throw Error("KILN_CPU is \"" + std::string(name) + "\"; set it to one of " + names + "or unset it");
}

}  // namespace

ir::Target target_named(Family family, std::string_view name) {
  static const ir::Target host{.l1_bytes = platform::cache_bytes(1).value_or(ir::Target().l1_bytes),
                               .l2_bytes = platform::cache_bytes(2).value_or(ir::Target().l2_bytes),
                               .tune_for = llvm::sys::getHostCPUName().str()};
  const InstructionSet& row = sets_of(family)[row_named(family, name)];
  ir::Target target = family == kHostFamily ? host : ir::Target();
  target.family = family;
  target.architecture = row.architecture;
  target.features = row.features;
  target.vector_bytes = target.register_bytes = row.vector_bytes;
  target.vector_registers = row.vector_registers;
  target.byte_dot = row.byte_dot;
  target.dots_pairs = row.dots_pairs;
  return target;
}

ir::Target host_target() {
  // Asking the CPU traps to the hypervisor on a virtual machine, so it is asked once.
  static const std::vector<bool> supported = find_supported();
  const char* variable = std::getenv("KILN_CPU");
  const std::string_view cap = variable == nullptr ? "" : variable;
  std::size_t row = cap.empty() || cap == kEmulated ? supported.size() - 1 : row_named(kHostFamily, cap);
  while (!supported[row]) --row;
  ir::Target target = target_named(kHostFamily, sets_of(kHostFamily)[row].name);
  if (cap == kEmulated) {
    target.vector_bytes = kX86Sets.back().vector_bytes;
    target.vector_registers = kX86Sets.back().vector_registers;
  }
  return target;
}

}  // namespace kiln::codegen
