#include <filesystem>

#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/text.h"
#include "compiler/ir/value.h"
#include "compiler/lower/program.h"
#include "tests/compiler/agreement.h"
#include "tests/support/scratch_folder.h"

namespace kiln::testing {
namespace {

using ir::DType;
using ir::ScalarOp;
using ir::Value;

class Graphs : public ::testing::Test {
 protected:
  Value input(const ir::Sizes& shape, bool is_weight = false) {
    const ir::Node source{ir::Source{sources_++, is_weight}, DType::Float32, {count_of(shape)}, {}};
    return reshape(make(graph, source), shape);
  }
  Value weight(const ir::Sizes& shape) { return input(shape, true); }

  lower::Program lowered(Value output) {
    graph.outputs = {storable(output).id()};
    const ir::Target target = codegen::host_target();
    return lower::lower(compiler::optimize(graph, {target}).main, target);
  }

  template <typename Op>
  static int count(const ir::Graph& in) {
    int found = 0;
    for (ir::NodeId id = 0; id < in.size(); ++id) found += in[id].is<Op>() ? 1 : 0;
    return found;
  }

  ir::Graph graph;

 private:
  ir::StorageId sources_ = 0;
};

Value exp_of(Value x) { return pointwise(ScalarOp::Exp, {x}); }

TEST_F(Graphs, AConvolutionTakesTheFormThatItsTuningAllows) {
  // 30 is no whole number of tiles, so Winograd's result is a view, which an output may not be.
  const ir::Convolution padded{.stride = {1, 1}, .dilation = {1, 1}, .padding = {1, 1}};
  graph.outputs = {make(padded, {1, 30, 30, 64}, {input({1, 30, 30, 64}), weight({64, 64, 3, 3})}).id()};

  for (const bool winograd : {false, true}) {
    const ir::Graph after = passes::expand_layers(graph, {.winograd = winograd});
    ir::verify(after);
    EXPECT_EQ(count<ir::Convolution>(after), 0);
    EXPECT_EQ(count<ir::Repair>(after), winograd ? 1 : 0);
  }
}

TEST_F(Graphs, DeadCodeGoesButGuardsAndAtenCallsStay) {
  const Value x = input({1});
  exp_of(x * 3);
  graph.add({ir::Guard{}, DType::Bool, {}, {less(x, 0).id()}});
  graph.add({ir::Aten{0, {0}, true}, DType::Bool, {}, {x.id()}});
  graph.outputs = {(x + 1).id()};

  const ir::Graph after = passes::eliminate_dead_code(graph);
  ir::verify(after);
  EXPECT_EQ(count<ir::Pointwise>(after), 2) << to_text(after);
  EXPECT_EQ(count<ir::Guard>(after), 1);
  EXPECT_EQ(count<ir::Aten>(after), 1);
}

TEST_F(Graphs, EqualExpressionsAreComputedOnce) {
  const Value x = input({5});
  graph.outputs = {(exp_of(x * 2) - exp_of(x * 2)).id()};
  EXPECT_EQ(count<ir::Pointwise>(passes::eliminate_common_subexpressions(graph)), 3);
}

TEST_F(Graphs, NearlyEqualConstantsAndRepeatedAtenCallsStayApart) {
  for (const double number : {0.0, -0.0, 1.0, std::nextafter(1.0, 2.0), 1e-300, 2e-300})
    graph.outputs.push_back(constant(graph, number, DType::Float64).id());
  for (int draw = 0; draw < 2; ++draw) graph.add({ir::Aten{}, DType::Bool, {}, {}});
  EXPECT_EQ(passes::eliminate_common_subexpressions(graph).size(), graph.size());
}

TEST_F(Graphs, WhatDependsOnWeightsAloneIsFolded) {
  graph.outputs = {(input({5}) * exp_of(weight({5}) + weight({5}))).id()};
  const passes::FoldedGraph after = passes::fold_constants(graph);
  ir::verify(after.main);
  EXPECT_EQ(count<ir::Pointwise>(after.main), 1);
  EXPECT_EQ(count<ir::Source>(after.main), 1);
  ASSERT_EQ(after.folds.size(), 1U);
  EXPECT_EQ(count<ir::Pointwise>(after.folds[0]), 2);
}

TEST_F(Graphs, ARandomDrawIsNeverFolded) {
  const ir::NodeId draw = graph.add({ir::Aten{}, DType::Bool, {}, {}});
  graph.outputs = {(make(graph, {ir::AtenResult{}, DType::Float32, {5}, {draw}}) * 2).id()};
  EXPECT_TRUE(passes::fold_constants(graph).folds.empty());
}

TEST_F(Graphs, AChainOfPointwiseOpsAndViewsIsOneKernel) {
  const lower::Program program =
      lowered(exp_of(transpose(input({33, 17}) * 2, 0, 1) + input({33})) * slice(input({17, 66}), 1, 0, 33, 2) + 1);
  EXPECT_EQ(program.kernels.size(), 1U) << to_text(program);
}

TEST_F(Graphs, ASoftmaxIsOneKernel) {
  const Value x = input({65, 17});
  const Value weights = exp_of(x - reduce(ScalarOp::Max, x, {1}));
  const lower::Program program = lowered(x * reduce(ScalarOp::Add, weights, {1}));
  EXPECT_EQ(program.kernels.size(), 1U) << to_text(program);
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST_F(Graphs, AProductWithItsBiasActivationAndResidualIsOneKernel) {
  const Value product = matmul(input({1, 33, 65}), weight({1, 65, 129}));
  const lower::Program program = lowered(maximum(product + weight({129}), 0) + input({33, 129}));
  EXPECT_EQ(program.kernels.size(), 1U) << to_text(program);
  EXPECT_EQ(program.steps.size(), 1U);
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST_F(Graphs, AttentionIsAFewStepsAndItsMemoryIsLinearInTheLength) {
  const Value x = input({1, 4096, 32});
  const Value query = matmul(x, weight({1, 32, 32}));
  const Value key = matmul(x, weight({1, 32, 32}));
  const Value value = matmul(x, weight({1, 32, 32}));
  const Value scores = exp_of(matmul(query, transpose(key, 1, 2)));
  const lower::Program program = lowered(matmul(scores / reduce(ScalarOp::Add, scores, {2}), value));
  // The projections, perhaps the keys' layout, the attention itself, and the output's last rows cut off.
  EXPECT_LE(program.steps.size(), 4U) << to_text(program);
  EXPECT_LE(program.arena_bytes + program.local_bytes, scores.node().bytes().fixed() / 10);
}

TEST_F(Graphs, AChainOfLayersTakesTurnsInTwoBuffers) {
  Value x = input({1, 64, 64});
  for (int layer = 0; layer < 10; ++layer) x = maximum(matmul(x, weight({1, 64, 64})), 0);
  const lower::Program program = lowered(x);
  EXPECT_EQ(program.steps.size(), 10U);
  EXPECT_LE(program.arena_bytes, 2 * x.node().bytes().fixed());
}

TEST_F(Graphs, TheVerifierRejectsEachKindOfBadNodeAndNamesIt) {
  const ir::NodeId x = input({6}).id();
  const ir::NodeId index = iota(graph, {6}).id();
  const ir::NodeId stepped = slice(Value(graph, x), 0, 0, 3, 2).id();
  ir::verify(graph);
  const std::vector<ir::Node> bad_nodes{
      {ir::Pointwise{ScalarOp::Neg}, DType::Float32, {6}, {graph.size()}},
      {ir::Pointwise{ScalarOp::Add}, DType::Float32, {6}, {x}},
      {ir::Pointwise{ScalarOp::Add}, DType::Float32, {6}, {x, index}},
      {ir::Pointwise{ScalarOp::Add}, DType::Float32, {6}, {x, stepped}},
      {ir::Pointwise{ScalarOp::Exp}, DType::Int64, {6}, {index}},
      {ir::Pointwise{ScalarOp::Cast}, DType::Float16, {6}, {index}},
      {ir::Pointwise{ScalarOp::Cast}, DType::Complex64, {6}, {x}},
      {ir::Pointwise{ScalarOp::DotBytes}, DType::Int32, {6}, {x, x}},
      {ir::Constant{0.5}, DType::Int64, {}, {}},
      {ir::View{{{3}, {3}, 0}}, DType::Float32, {3}, {x}},
      {ir::View{{{3}, {-1}, 1}}, DType::Float32, {3}, {x}},
      {ir::Reduce{ScalarOp::Add, 4}, DType::Float32, {2}, {x}},
      {ir::MatMul{}, DType::Float32, {1, 6, 6}, {x, x}},
      {ir::Gather{{{6}, {0}, 0}, {{1, 7}}}, DType::Float32, {6}, {x, index}},
      {ir::Assemble{{{{6}, {1}, 1}}}, DType::Float32, {6}, {x}},
      {ir::Scatter{{{3}, {1}, 4}}, DType::Float32, {6}, {x, stepped}},
      {ir::Reinterpret{}, DType::Int64, {6}, {x}},
      {ir::Guard{}, DType::Bool, {}, {x}},
  };
  for (const ir::Node& node : bad_nodes) {
    ir::Graph bad = graph;
    bad.add(node);
    try {
      ir::verify(bad);
      ADD_FAILURE() << "accepted " << to_text(node);
    } catch (const ir::InternalError& error) {
      EXPECT_NE(std::string(error.what()).find(to_text(node)), std::string::npos) << error.what();
    }
  }
  graph.outputs = {stepped};
  EXPECT_THROW(ir::verify(graph), ir::InternalError);
}

/// The message of the `kiln::Error` that a first call throws, or nothing.
std::string first_call_error(Compiled& fast) {
  const torch::NoGradGuard no_grad;
  try {
    fast(torch::ones({23}));
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

Compiled compile_chain(const Options& options = {}) {
  return compile([](const at::Tensor& x) { return (x * 1.75).erf(); }, options);
}

TEST(Environment, KilnDumpWritesTheGraphAfterEachPassAndTheMachineCode) {
  const ScratchFolder folder;
  const ScopedEnvironment dump("KILN_DUMP", folder / "new");
  Compiled fast = compile_chain();
  ASSERT_EQ(first_call_error(fast), "");
  const auto dumped = [&](std::string_view ending) {
    for (const auto& file : std::filesystem::directory_iterator(folder / "new")) {
      if (file.path().string().ends_with(ending)) return read_file(file.path());
    }
    return std::string();
  };
  for (const char* ending : {"functionalize.graph", "dead_code.graph", "common_subexpressions.graph",
                             "fold_constants.graph", ".program", ".s"}) {
    EXPECT_NE(dumped(ending).find("erf"), std::string::npos) << ending;
  }
}

TEST(Environment, AKilnDumpThatCannotBeWrittenIsNamedAsTheCause) {
  const ScratchFolder folder;
  write_file(folder / "file", "not a folder");
  const ScopedEnvironment dump("KILN_DUMP", folder / "file");
  Compiled fast = compile_chain({.strict = true});
  EXPECT_NE(first_call_error(fast).find("KILN_DUMP: cannot write " + (folder / "file").string()), std::string::npos);
}

TEST(Environment, AnUnknownKilnCpuIsAnErrorThatListsTheChoicesAndTheWrapperStillWorks) {
  Compiled fast = compile_chain();
  {
    const ScopedEnvironment cpu("KILN_CPU", "altivec");
    const std::string choices = platform::kIsArm ? "bf16, i8mm, dotprod, " : "avx512-bf16, avx512-vnni, avx512, ";
    EXPECT_NE(first_call_error(fast).find("\"altivec\"; set it to one of " + choices), std::string::npos);
  }
  EXPECT_EQ(first_call_error(fast), "");
  EXPECT_EQ(explain(fast).compiled_calls, 1);
}

TEST(Environment, KilnCpuCapsTheVectorWidth) {
  for (const auto& [name, most_bytes] : {std::pair{"baseline", 16}, {"avx2", 32}, {"avx512", 64}}) {
    if (platform::kIsArm && most_bytes > 16) continue;
    const ScopedEnvironment cpu("KILN_CPU", name);
    EXPECT_LE(codegen::host_target().vector_bytes, most_bytes);
  }
  const ScopedEnvironment cpu("KILN_CPU", "avx512-emulated");
  EXPECT_EQ(codegen::host_target().vector_bytes, 64);
}

}  // namespace
}  // namespace kiln::testing
