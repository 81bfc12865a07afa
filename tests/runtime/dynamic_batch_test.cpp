#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using DeclaredBatch = WrapperTest;
using TorchScript = WrapperTest;

void expect_serves(Compiled fast, const Unary& eager, const std::vector<std::int64_t>& sizes, std::int64_t plans) {
  for (const std::int64_t size : sizes) {
    const Tensor x = torch::randn({size, 6});
    EXPECT_TRUE(agree(fast(x), eager(x))) << size;
  }
  EXPECT_TRUE(ran_compiled(fast, std::ssize(sizes)));
  EXPECT_EQ(explain(fast).compilations, plans);
}

std::string refusal_of(const Unary& function) {
  return message_of<NotTraceable>([&] { compile(function)->declare_dynamic_batch({torch::randn({3, 6})}); });
}

TEST_F(DeclaredBatch, TwoPlansServeTheRangeWithTheOriginalAndWithout) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  fast->declare_dynamic_batch({torch::randn({1, 6})}, {.max = 40});
  std::stringstream bytes;
  kiln::save(fast, bytes);
  for (const Compiled& model : {fast, without_original(fast)}) expect_serves(model, net, {5, 2, 40, 1, 23}, 2);
  // A new original has not been followed at two sizes yet, so its first plan is for one alone.
  expect_serves(kiln::load(bytes, Mlp()), net, {5, 2, 40, 1, 23}, 3);
  bytes.seekg(0);
  Compiled warmed = kiln::load(bytes, Mlp());
  warmed->warm_up();
  expect_serves(warmed, net, {5, 2, 40, 1, 23}, 2);
  const Signature signature = fast->signatures().at(0);
  EXPECT_EQ(signature.ranges, (std::vector<Signature::Range>{{"batch", 1, 40}}));
  EXPECT_EQ(signature.inputs[0].dynamic_sizes, (std::map<std::int64_t, std::string>{{0, "batch"}}));
}

TEST_F(DeclaredBatch, SizesThatTheModelComputesFollowIt) {
  const Unary function = [](const Tensor& x) {
    const std::int64_t rows = x.size(0);
    return torch::cat({x.view({rows * 2, 3}) / rows, torch::ones({rows + 1, 3})}) +
           torch::arange(3 * rows + 1).unsqueeze(1) * torch::tensor(rows);
  };
  Compiled fast = compile(function);
  fast->declare_dynamic_batch({torch::randn({4, 6})}, {.min = 2});
  expect_serves(without_original(fast), function, {11, 2, 50}, 1);
}

TEST_F(DeclaredBatch, OnlyTheNamedInputsHaveTheBatch) {
  Compiled fast = compile(Binary([](const Tensor& weights, const Tensor& x) { return x.matmul(weights); }));
  fast->declare_dynamic_batch({torch::randn({6, 2}), torch::randn({6, 6})}, {.inputs = {1}});
  const Tensors inputs{torch::randn({6, 2}), torch::randn({9, 6})};
  EXPECT_TRUE(agree(without_original(fast)->run(inputs)[0], inputs[1].matmul(inputs[0])));
}

TEST_F(DeclaredBatch, ASizeOutsideTheRangeRunsTheOriginalOrIsNamed) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  fast->declare_dynamic_batch({torch::randn({2, 6})}, {.max = 8});
  const Tensor x = torch::randn({9, 6});
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(fell_back_because(fast, "batch from 1 to 8"));
  EXPECT_TRUE(
      mentions(message_of<InputMismatch>([&] { without_original(fast)(x); }), "dimension 0 of input 0 (batch)"));
}

TEST_F(DeclaredBatch, AModelThatDependsOnTheSizeOtherwiseIsRefusedWithTheReason) {
  EXPECT_TRUE(mentions(refusal_of([](const Tensor& x) { return x.size(0) > 50 ? x.sin() : x.cos(); }),
                       "at batch size 64, it calls aten::sin in place of aten::cos"));
  EXPECT_TRUE(
      mentions(refusal_of([](const Tensor& x) { return x * (1.0 / static_cast<double>(x.size(0))); }), "aten::mul"));
  EXPECT_TRUE(mentions(refusal_of([](const Tensor& x) { return torch::stack(x.unbind()); }), "aten::unbind"));
  const Tensors gains{torch::randn({6}), torch::randn({6})};
  EXPECT_TRUE(mentions(refusal_of([&](const Tensor& x) { return x * gains[x.size(0) % 2]; }), "constants"));
  EXPECT_TRUE(mentions(refusal_of([](const Tensor& x) { return x.view({3, 6}); }), "at batch size 2, it fails"));
  EXPECT_TRUE(
      mentions(message_of<Error>([] { compile(Mlp())->declare_dynamic_batch({torch::randn({65, 6})}); }), "1 to 64"));
}

TEST_F(DeclaredBatch, SpecialCasesProductsAndQuotientsGiveEagersResultAtEverySize) {
  const std::vector<Unary> functions{
      [](const Tensor& x) { return x.size(0) == 1 ? x * 2 : x.cos(); },
      [](const Tensor& x) { return x.size(0) % 12 == 0 ? x.sin() : x.cos(); },
      [](const Tensor& x) { return x.slice(0, 0, x.size(0) / 2) * 2; },
      [](const Tensor& x) { return x.matmul(x.t()).flatten(); },
  };
  for (const Unary& function : functions) {
    for (Compiled fast : {compile(function), compile_pure(function)}) {
      fast->declare_dynamic_batch({torch::ones({3, 6})});
      for (Compiled model : {fast, without_original(fast)}) {
        for (const std::int64_t size : {24, 1, 13, 12, 64, 60}) {
          const Tensor x = torch::randn({size, 6});
          EXPECT_TRUE(agree(model(x), function(x))) << size;
        }
        EXPECT_GE(explain(model).compiled_calls, 5) << explain(model);
        EXPECT_EQ(explain(model).fallback_calls, 0) << explain(model);
      }
    }
  }
}

TEST_F(DeclaredBatch, ALoadedTraceDoesNotStandForAnotherOriginal) {
  const auto clamp_at = [](double limit) { return Unary([limit](const Tensor& x) { return x.clamp_max(limit); }); };
  Compiled fast = compile(clamp_at(100));
  fast->declare_dynamic_batch({torch::randn({2, 6})});
  std::stringstream bytes;
  kiln::save(fast, bytes);
  Compiled other = kiln::load(bytes, clamp_at(50));
  other(torch::randn({3, 6}));
  EXPECT_TRUE(agree(other(torch::full({3, 6}, 70.0)), torch::full({3, 6}, 50.0)));
}

TEST_F(DeclaredBatch, AWarmUpCoversTheRangeAndNothingElseCompiles) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net, {.compile_on_call = false});
  fast->declare_dynamic_batch({torch::randn({1, 6})});
  Compiled cold = without_original(fast);
  const Tensor x = torch::randn({3, 6});
  EXPECT_TRUE(agree(cold(x), net(x)));
  EXPECT_TRUE(fell_back_because(cold, "compile_on_call"));
  for (Compiled model : {fast, without_original(fast)}) {
    model->warm_up();
    expect_serves(model, net, {1, 7, 64}, 2);
  }
}

TEST_F(TorchScript, ALoadedModuleRunsCompiledWithLiveWeightsAndSaves) {
  torch::jit::Module source("Net");
  source.register_attribute("training", c10::BoolType::get(), true);
  source.register_parameter("weight", torch::randn({6, 3}), /*is_buffer=*/false);
  source.define(R"(
    def forward(self, x, shift: float = 1.0):
        return torch.dropout(torch.tanh(x @ self.weight), 1.0, self.training).view(x.size(0), -1) + shift
  )");
  std::stringstream bytes;
  source.save(bytes);
  torch::jit::Module script = torch::jit::load(bytes);
  const Unary eager = [&](const Tensor& x) { return script.forward({x}).toTensor(); };

  Compiled fast = compile(script);
  fast->eval();
  EXPECT_FALSE(script.is_training());
  fast->declare_dynamic_batch({torch::randn({2, 6})});
  script.attr("weight").toTensor().mul_(2);
  EXPECT_EQ(fast->named_parameters().keys(), std::vector<std::string>{"weight"});
  const Compiled clone(std::dynamic_pointer_cast<CompiledImpl>(fast->clone()));
  for (const Compiled& model : {fast, without_original(fast)}) expect_serves(model, eager, {4, 9, 30}, 1);
  expect_serves(clone, eager, {4, 9, 30}, 2);
  script.train();
  EXPECT_TRUE(agree(fast(torch::randn({4, 6})), torch::ones({4, 3})));
  EXPECT_THROW(fast->run(Tensors(3, torch::ones({1}))), InputMismatch);
}

}  // namespace
}  // namespace kiln::testing
