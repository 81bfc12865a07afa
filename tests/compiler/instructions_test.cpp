// The instructions of products for each CPU that kiln knows, whether or not this is one.

#include <gtest/gtest.h>
#include <llvm-c/Target.h>

#include <algorithm>
#include <cstdlib>
#include <regex>
#include <sstream>

#include "compiler/codegen/jit.h"
#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "compiler/ir/value.h"
#include "tests/support/scratch_folder.h"

namespace kiln::testing {
namespace {

using ir::Encoding;
using ir::Family;

class Instructions : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    for (const auto initialize :
         {LLVMInitializeX86TargetInfo, LLVMInitializeX86Target, LLVMInitializeX86TargetMC, LLVMInitializeX86AsmPrinter,
          LLVMInitializeAArch64TargetInfo, LLVMInitializeAArch64Target, LLVMInitializeAArch64TargetMC,
          LLVMInitializeAArch64AsmPrinter}) {
      initialize();
    }
  }
};

std::string assembly_of_kernels(const ir::Graph& graph, const ir::Target& target) {
  std::string text;
  for (const lower::Kernel& kernel : lower::lower(compiler::optimize(graph, {target}).main, target).kernels)
    text += codegen::assembly_of(kernel, target, "kernel");
  return text;
}

std::string assembly_of_product(Encoding encoding, const ir::Target& target) {
  ir::Graph graph;
  const ir::Value rows = make(graph, {ir::Source{0}, ir::DType::Float32, {1, 120, 384}, {}});
  const ir::Value weights = make(graph, {ir::Source{1, true, encoding}, ir::DType::Float32, {1, 384, 1536}, {}});
  graph.outputs = {matmul(rows, weights).id()};
  return assembly_of_kernels(graph, target);
}

std::int64_t count_matches(const std::string& text, const std::string& pattern) {
  const std::regex expression(pattern);
  return std::distance(std::sregex_iterator(text.begin(), text.end(), expression), std::sregex_iterator());
}

/// Of the loops without a label inside, the one in which `pattern` matches most often.
std::string inner_loop(const std::string& assembly, const std::string& pattern) {
  std::istringstream lines(assembly);
  std::string best;
  std::string label;
  std::string block;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(".LBB")) {
      label = line.substr(0, line.find(':'));
      block.clear();
    }
    block += line + "\n";
    if (!label.empty() && line.ends_with(label) && count_matches(block, pattern) > count_matches(best, pattern))
      best = block;
  }
  return best;
}

double cycles_per_turn(const std::string& loop, const std::string& cpu) {
  constexpr int kTurns = 200;
  const ScratchFolder folder;
  write_file(folder / "loop.s", loop);
  const std::string command = KILN_LLVM_MCA " -mtriple=aarch64 -mcpu=" + cpu +
                              " -iterations=" + std::to_string(kTurns) + " -o '" + (folder / "report").string() +
                              "' '" + (folder / "loop.s").string() + "'";
  EXPECT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor): the command is this test's own.
  const std::string report = read_file(folder / "report");
  const std::string heading = "Total Cycles:";
  return std::stod(report.substr(report.find(heading) + heading.size())) / kTurns;
}

TEST_F(Instructions, EachSetHasItsOwnForLowPrecision) {
  struct Row {
    Family family;
    const char* name;
    const char* for_int8;
    const char* for_int4;
    const char* for_bfloat16;
  };
  for (const Row& row : {Row{Family::X86, "baseline", "\tpmaddwd", "\tpmaddwd", "\tmulps"},
                         {Family::X86, "avx2", "vpmaddubsw", "vpmaddubsw", "vfmadd"},
                         {Family::X86, "avx2-vnni", "{vex}\tvpdpbusd", "{vex}\tvpdpbusd", "vfmadd"},
                         {Family::X86, "avx512", "vpmaddubsw", "vpmaddubsw", "vfmadd"},
                         {Family::X86, "avx512-vnni", "vpdpbusd", "vpdpbusd", "vfmadd"},
                         {Family::X86, "avx512-bf16", "vpdpbusd", "vpdpbusd", "vdpbf16ps"},
                         {Family::Arm, "baseline", "\tsadalp", "\tsadalp", "\tfmla"},
                         {Family::Arm, "dotprod", "\tsdot", "\tsdot", "\tfmla"},
                         {Family::Arm, "i8mm", "dot", "\tsdot", "\tfmla"},
                         {Family::Arm, "bf16", "dot", "\tsdot", "\tbfdot"}}) {
    SCOPED_TRACE(row.name);
    const ir::Target target = codegen::target_named(row.family, row.name);
    for (const auto& [encoding, wanted] : {std::pair{Encoding::BFloat16, row.for_bfloat16},
                                           {Encoding::Int8, row.for_int8},
                                           {Encoding::Int4, row.for_int4}}) {
      const std::string text = assembly_of_product(encoding, target);
      EXPECT_NE(text.find(wanted), std::string::npos) << wanted;
      EXPECT_EQ(text.find("%zmm") != std::string::npos, target.vector_bytes == 64);
      EXPECT_TRUE(target.byte_dot == ir::ByteDot::Unsigned || count_matches(text, "vpdpbusd|usdot|sudot") == 0);
      EXPECT_TRUE(target.dots_pairs || count_matches(text, "vdpbf16ps|bfdot") == 0);
      EXPECT_TRUE(std::string_view(row.name) != "baseline" || count_matches(text, "sdot") == 0);
    }
  }
}

TEST_F(Instructions, ArmTilesMultiplyByLaneWithoutSpillsAndKeepANeoverseBusy) {
  struct Core {
    const char* name;
    const char* set;
    double vector_units;
  };
  for (const Core& core : {Core{"neoverse-n1", "dotprod", 2}, {"neoverse-v2", "bf16", 4}}) {
    for (const auto& [encoding, product] :
         {std::pair{Encoding::None, "\tfmla\t.*\\]"}, {Encoding::Int8, "dot\t.*\\]"}}) {
      ir::Target target = codegen::target_named(Family::Arm, core.set);
      target.tune_for = core.name;
      const std::string loop = inner_loop(assembly_of_product(encoding, target), product);
      SCOPED_TRACE(core.name + ("\n" + loop));
      const auto products = static_cast<double>(count_matches(loop, product));
      ASSERT_GE(products, 48);
      EXPECT_EQ(count_matches(loop, "\\[sp|\\[x29, #-|\tst[a-z0-9]*\t"), 0);
      const double share_of_peak = products / core.vector_units / cycles_per_turn(loop, core.name);
      RecordProperty(core.name + std::string(encoding == Encoding::None ? "_float32" : "_int8"),
                     std::to_string(share_of_peak));
      EXPECT_GT(share_of_peak, 0.9);
    }
  }
}

}  // namespace
}  // namespace kiln::testing
