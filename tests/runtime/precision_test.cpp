#include <gtest/gtest.h>
#include <kiln/kiln.h>
#include <torch/torch.h>

#include <sstream>

#include "compiler/codegen/jit.h"
#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "compiler/ir/value.h"

namespace kiln::testing {
namespace {

torch::nn::Sequential wide_mlp() {
  torch::nn::Sequential net(torch::nn::Linear(64, 256), torch::nn::ReLU(), torch::nn::Linear(256, 32));
  net->eval();
  return net;
}

double error_of(const at::Tensor& result, const at::Tensor& exact) {
  return ((result - exact).norm() / exact.norm()).item<double>();
}

TEST(Precisions, AModuleTakesItAndItsCompactFileGivesTheSame) {
  const torch::NoGradGuard no_grad;
  torch::nn::Sequential net = wide_mlp();
  Compiled fast = compile(net, {.precision = Precision::Int8});
  for (int i = 0; i < 3; ++i) fast(torch::randn({8, 64}));
  const at::Tensor x = torch::randn({8, 64});
  const at::Tensor result = fast(x);
  EXPECT_EQ(explain(fast).fallback_calls, 0);
  EXPECT_GT(error_of(result, net->forward(x)), 1e-3);

  const PrecisionError error = precision_error(fast, {x});
  EXPECT_NEAR(error.relative, error_of(result, net->forward(x)), 1e-5);
  EXPECT_EQ(error.layers.size(), 2);

  std::stringstream whole;
  std::stringstream compact;
  save(fast, whole);
  save(fast, compact, {.compact = true});
  EXPECT_LT(compact.str().size() * 3, whole.str().size());
  Compiled loaded = load(compact);
  EXPECT_TRUE(loaded(x).equal(result));
  EXPECT_TRUE(explain(loaded).aten_ops.empty());
  EXPECT_LT(error_of(load(whole, {.full_precision = {{"0", "2"}}})(x), net->forward(x)), 1e-6);
}

TEST(Precisions, AnUnknownLayerIsAnError) {
  EXPECT_THROW(compile(wide_mlp(), {.precision = Precision::Int4, .full_precision = {"head"}}), Error);
}

std::string assembly_of_product(ir::Encoding encoding, const ir::Target& target) {
  ir::Graph graph;
  const ir::Value rows = make(graph, {ir::Source{0}, ir::DType::Float32, {1, 24, 128}, {}});
  const ir::Value weights = make(graph, {ir::Source{1, true, encoding}, ir::DType::Float32, {1, 128, 64}, {}});
  graph.outputs = {matmul(rows, weights).id()};
  std::string text;
  for (const lower::Kernel& kernel : lower::lower(compiler::optimize(graph, {target}).main, target).kernels)
    text += codegen::assembly_of(kernel, target, "kernel");
  return text;
}

TEST(Precisions, EachInstructionSetUsesItsOwnInstructionsWhetherOrNotThisCpuHasThem) {
  struct Row {
    const char* name;
    const char* for_integers;
    const char* for_bfloat16;
  };
  for (const Row& row : {Row{"baseline", "\tpmaddwd", "\tmulps"},
                         {"avx2", "vpmaddubsw", "vfmadd"},
                         {"avx2-vnni", "{vex}\tvpdpbusd", "vfmadd"},
                         {"avx512", "vpmaddubsw", "vfmadd"},
                         {"avx512-vnni", "vpdpbusd", "vfmadd"},
                         {"avx512-bf16", "vpdpbusd", "vdpbf16ps"}}) {
    SCOPED_TRACE(row.name);
    const ir::Target target = codegen::target_named(row.name);
    for (const ir::Encoding encoding : {ir::Encoding::BFloat16, ir::Encoding::Int8, ir::Encoding::Int4}) {
      const std::string text = assembly_of_product(encoding, target);
      EXPECT_NE(text.find(encoding == ir::Encoding::BFloat16 ? row.for_bfloat16 : row.for_integers), std::string::npos);
      EXPECT_EQ(text.find("%zmm") != std::string::npos, target.vector_bytes == 64);
      EXPECT_TRUE(target.dots_bytes || text.find("vpdpbusd") == std::string::npos);
      EXPECT_TRUE(target.dots_pairs || text.find("vdpbf16ps") == std::string::npos);
    }
  }
}

}  // namespace
}  // namespace kiln::testing
