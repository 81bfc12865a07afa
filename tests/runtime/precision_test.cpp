#include <gtest/gtest.h>
#include <kiln/kiln.h>
#include <torch/torch.h>

#include <sstream>

#include "platform/cpu.h"
#include "tests/support/scoped_environment.h"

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

TEST(Precisions, EachInstructionSetGivesTheSameProducts) {
  const torch::NoGradGuard no_grad;
  const std::vector<const char*> sets = platform::kIsArm ? std::vector{"dotprod", "i8mm", "bf16"}
                                                         : std::vector{"avx2", "avx2-vnni", "avx512", "avx512-bf16"};
  for (const auto& [precision, most_error] :
       {std::pair{Precision::BFloat16, 0.004}, {Precision::Int8, 0.012}, {Precision::Int4, 0.1}}) {
    for (const auto& [rows, depth, columns] : {std::tuple{1, 256, 64}, {23, 100, 37}, {12, 44, 8}}) {
      torch::nn::Linear layer(depth, columns);
      const at::Tensor x = torch::randn({rows, depth});
      const auto result_with = [&, chosen = precision](const char* set) {
        const ScopedEnvironment cpu("KILN_CPU", set);
        Compiled fast = compile(layer, {.assume_pure = true, .precision = chosen});
        fast(torch::randn_like(x));
        at::Tensor result = fast(x);
        EXPECT_EQ(explain(fast).compiled_calls, 2);
        return result;
      };
      const at::Tensor plain = result_with("baseline");
      EXPECT_GT(error_of(plain, layer(x)), 1e-4);
      EXPECT_LT(error_of(plain, layer(x)), most_error);
      // Only a dot of pairs rounds the rows to bfloat16.
      for (const char* set : sets)
        EXPECT_LT(error_of(result_with(set), plain), precision == Precision::BFloat16 ? most_error : 1e-5) << set;
    }
  }
}

}  // namespace
}  // namespace kiln::testing
