#include <ATen/autocast_mode.h>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using Guards = WrapperTest;

TEST_F(Guards, EachSizeRankDtypeAndLayoutGetsAPlanOfItsOwn) {
  const Unary model = [](const Tensor& x) { return (x * 2).sum(-1) + x.flatten()[1]; };
  Compiled fast = compile(model);
  const std::vector<std::function<Tensor()>> inputs{
      [] { return torch::randn({3, 4}); },
      [] { return torch::randn({5, 4}); },
      [] { return torch::randn({4}); },
      [] { return torch::randn({3, 4}, torch::kDouble); },
      [] { return torch::randint(9, {3, 4}, torch::kInt); },
      [] { return torch::randn({4, 3}).t(); },
      [] { return torch::randn({3, 8}).slice(1, 0, 8, 2); },
      [] { return torch::randn({1, 4}).expand({3, 4}); },
      [] { return torch::randn({2, 3, 4, 5}).contiguous(torch::MemoryFormat::ChannelsLast); },
  };
  for (int round = 0; round < 2; ++round) {
    for (const auto& make : inputs) {
      const Tensor x = make();
      EXPECT_TRUE(agree(fast(x), model(x)));
    }
  }
  const Tensor offset = torch::randn({5, 4}).slice(0, 2);
  EXPECT_TRUE(agree(fast(offset), model(offset)));
  EXPECT_TRUE(ran_compiled(fast, 2 * std::ssize(inputs) + 1));
  EXPECT_EQ(explain(fast).traces, std::ssize(inputs));
}

TEST_F(Guards, HalvesAndTypesWithoutKernelsRunCompiled) {
  const Unary model = [](const Tensor& x) { return (x * x + 1).sum(0); };
  Compiled fast = compile(model);
  for (const auto dtype : {torch::kHalf, torch::kBFloat16, torch::kComplexFloat}) {
    fast(torch::randn({3, 5}, dtype));
    const Tensor x = torch::randn({3, 5}, dtype);
    // Halves are rounded once, at the end.
    EXPECT_TRUE(torch::equal(fast(x), x.is_complex() ? model(x) : model(x.to(torch::kFloat)).to(dtype)));
  }
  EXPECT_TRUE(ran_compiled(fast, 6));
}

TEST_F(Guards, EmptyAndScalarTensorsRunCompiled) {
  const Unary model = [](const Tensor& x) { return x.exp().sum() + x; };
  Compiled fast = compile(model);
  for (const std::vector<std::int64_t>& sizes : {std::vector<std::int64_t>{}, {0}, {3, 0, 2}}) {
    fast(torch::randn(sizes));
    const Tensor x = torch::randn(sizes);
    EXPECT_TRUE(agree(fast(x), model(x)));
  }
  EXPECT_TRUE(ran_compiled(fast, 6));
}

TEST_F(Guards, OneTensorPassedTwiceIsNotTakenForTwo) {
  Compiled fast = compile(Binary([](const Tensor& a, const Tensor& b) { return a.is_same(b) ? a + 1 : a - b; }));
  const Tensor x = torch::randn({4});
  const Tensor y = torch::randn({4});
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(agree(fast->run({x, x})[0], x + 1));
    EXPECT_TRUE(agree(fast->run({x, y})[0], x - y));
  }
  EXPECT_TRUE(ran_compiled(fast, 4));
}

TEST_F(Guards, AnArgumentIsToldApartFromTheSameTensorInTheModel) {
  const Tensor held = torch::randn({4});
  Compiled fast = compile(Unary([&](const Tensor& x) { return x * 2 + held; }));
  EXPECT_TRUE(agree(fast(held), held * 3));
  const Tensor x = torch::randn({4});
  EXPECT_TRUE(agree(fast(x), x * 2 + held));
  EXPECT_TRUE(ran_compiled(fast, 1));

  Mlp net = in_eval_mode(Mlp());
  Compiled of_module = compile(net);
  EXPECT_TRUE(agree(of_module(net->hidden->weight), net(net->hidden->weight)));
  const Tensor other = torch::randn({17, 6});
  EXPECT_TRUE(agree(of_module(other), net(other)));
}

TEST_F(Guards, TheModeOfOneChildCounts) {
  Normalised net = in_eval_mode(Normalised());
  Compiled fast = compile(net);
  const Tensor x = torch::randn({64, 6});
  const Tensor plain = fast(x);
  net->dropout->train();
  EXPECT_FALSE(agree(fast(x), plain));
  net->dropout->eval();
  EXPECT_TRUE(agree(fast(x), plain));
  EXPECT_EQ(explain(fast).traces, 2);
}

TEST_F(Guards, InferenceModeSharesThePlanOfNoGrad) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  {
    const torch::InferenceMode inference;
    const Tensor x = torch::randn({2, 6});
    const Tensor y = fast(x);
    EXPECT_TRUE(y.is_inference());
    EXPECT_TRUE(agree(y, net(x)));
  }
  EXPECT_FALSE(fast(torch::randn({2, 6})).is_inference());
  EXPECT_TRUE(ran_compiled(fast, 2));
  EXPECT_EQ(explain(fast).traces, 1);
}

TEST_F(Guards, TheDefaultDtypeCounts) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x / 3; }));
  const Tensor x = torch::arange(4);
  EXPECT_EQ(fast(x).dtype(), torch::kFloat);
  torch::set_default_dtype(caffe2::TypeMeta::Make<double>());
  EXPECT_EQ(fast(x).dtype(), torch::kDouble);
  torch::set_default_dtype(caffe2::TypeMeta::Make<float>());
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(Guards, AutocastIsCompiledApart) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  const Tensor x = torch::randn({2, 6});
  fast(x);
  at::autocast::set_autocast_enabled(torch::kCPU, true);
  for (int i = 0; i < 3; ++i) fast(torch::randn({2, 6}));
  const std::int64_t compiled = explain(fast).compiled_calls;
  const Tensor y = fast(x);
  const Tensor expected = net(x);
  at::autocast::set_autocast_enabled(torch::kCPU, false);
  at::autocast::clear_cache();
  EXPECT_EQ(y.dtype(), torch::kBFloat16);
  EXPECT_TRUE(y.allclose(expected, 2e-2, 1e-2));
  EXPECT_TRUE(fast(x).allclose(net(x), 1e-5, 1e-6));
  EXPECT_EQ(explain(fast).compiled_calls, compiled + 2);
}

TEST_F(Guards, ChangedWeightsTakeEffectWithoutANewTrace) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  const Tensor& weight = net->hidden->weight;
  const std::vector<std::function<void()>> changes{
      [] {},
      [&] { weight.mul_(2); },
      [&] { weight.data().add_(0.5); },
      [&] { weight.set_data(torch::randn_like(weight)); },
      [&] { weight.data_ptr<float>()[3] = 7; },
      [&] { net->head->bias[1].fill_(4); },
      [&] {
        std::stringstream bytes;
        torch::save(Mlp(), bytes);
        torch::load(net, bytes);
      },
  };
  for (const auto& change : changes) {
    change();
    const Tensor x = torch::randn({4, 6});
    EXPECT_TRUE(agree(fast(x), net(x)));
  }
  EXPECT_TRUE(ran_compiled(fast, std::ssize(changes)));
  EXPECT_EQ(explain(fast).traces, 1);
}

TEST_F(Guards, WeightsInForeignMemoryAreFollowed) {
  Mlp net = in_eval_mode(Mlp());
  std::vector<float> memory(std::size_t{17} * 6, 0.25F);
  net->hidden->weight.set_data(torch::from_blob(memory.data(), {17, 6}));
  Compiled fast = compile(net);
  const Tensor x = torch::randn({4, 6});
  fast(x);
  memory[5] = -3;
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(Guards, ACapturedTensorStaysLive) {
  const Tensor scale = torch::ones({3, 3});
  Compiled fast = compile(Unary([&](const Tensor& x) { return x.mm(scale.data() + scale); }));
  const Tensor x = torch::randn({2, 3});
  fast(x);
  scale.mul_(5);
  EXPECT_TRUE(agree(fast(x), x.mm(scale * 2)));
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(Guards, AReplacedChildIsTracedAnew) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  const Tensor x = torch::randn({4, 6});
  fast(x);
  net->head = net->replace_module("head", torch::nn::Linear(17, 9));
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(fast->named_parameters()["head.weight"].is_same(net->head->weight));
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(Guards, ResetPicksUpAChangeThatKilnCannotSee) {
  double scale = 2;
  Compiled fast = compile(Unary([&](const Tensor& x) { return x * scale; }));
  const Tensor x = torch::randn({4});
  fast(x);
  scale = 3;
  reset(fast);
  EXPECT_TRUE(agree(fast(x), x * 3));
}

TEST_F(Guards, TheLeastRecentlyUsedPlanMakesRoom) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x + 1; }), {.max_plans = 2});
  for (const int rank : {1, 2, 1, 3, 1}) fast(torch::randn(std::vector<std::int64_t>(rank, 2)));
  EXPECT_EQ(explain(fast).compilations, 3);
  EXPECT_EQ(fast->signatures().size(), 2);
  fast(torch::randn({2, 2}));
  EXPECT_EQ(explain(fast).compilations, 4);
}

TEST_F(Guards, AWarmedSignatureOutlastsItsPlan) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x + 1; }), {.max_plans = 1});
  fast->warm_up({torch::randn({7})});
  fast(torch::randn({2}));
  fast(torch::randn({3}));
  const Tensor x = torch::randn({7});
  EXPECT_TRUE(agree(without_original(fast)(x), x + 1));
  EXPECT_TRUE(agree(fast(x), x + 1));
  EXPECT_EQ(explain(fast).traces, 3);
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(Guards, ShapesThatNeverRepeatShareAPlan) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x + 1; }));
  for (int size = 1; size <= 60; ++size) EXPECT_TRUE(agree(fast(torch::zeros({size})), torch::ones({size})));
  EXPECT_EQ(explain(fast).compilations, 3);
  EXPECT_TRUE(ran_compiled(fast, 60));
}

}  // namespace
}  // namespace kiln::testing
