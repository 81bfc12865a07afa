#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using AsAModule = WrapperTest;

TEST_F(AsAModule, TracesOnceAndThenRunsOnOtherValues) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  EXPECT_EQ(explain(fast).traces, 0);
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({4, 6});
    EXPECT_TRUE(agree(fast(x), net(x)));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
  EXPECT_EQ(explain(fast).traces, 1);
  EXPECT_EQ(explain(fast).compilations, 1);
  EXPECT_TRUE(warnings.empty());
}

TEST_F(AsAModule, FirstAndLaterCallsAgreeToTheBit) {
  Compiled fast = compile(in_eval_mode(Mlp()));
  const Tensor x = torch::randn({4, 6});
  const Tensor first = fast(x);
  EXPECT_TRUE(torch::equal(first, fast(x)));
}

TEST_F(AsAModule, HasTheOriginalsParametersAndBuffersUnderTheirOwnNames) {
  const Normalised net;
  const Compiled fast = compile(net);
  EXPECT_EQ(fast->named_parameters().keys(), net->named_parameters().keys());
  EXPECT_EQ(fast->named_buffers().keys(), net->named_buffers().keys());
  EXPECT_TRUE(fast->named_parameters()["head.weight"].is_same(net->head->weight));
  EXPECT_EQ(original(fast), net.ptr());
}

TEST_F(AsAModule, PassesModesAndConversionsToTheOriginal) {
  Mlp net;
  Compiled fast = compile(net);
  fast->eval();
  EXPECT_FALSE(net->hidden->is_training());
  net->train();
  EXPECT_TRUE(fast->is_training());

  fast(torch::randn({2, 6}));
  fast->to(torch::kDouble);
  const Tensor x = torch::randn({2, 6}, torch::kDouble);
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(AsAModule, NestsInSequentialAndInAnotherWrapper) {
  Mlp net;
  const Compiled inner = compile(net);
  torch::nn::Sequential chain(inner, torch::nn::ReLU());
  chain->eval();
  const Tensor x = torch::randn({5, 6});
  EXPECT_TRUE(agree(chain->forward(x), torch::relu(net(x))));
  EXPECT_TRUE(ran_compiled(inner, 1));

  Compiled outer = compile(chain);
  outer(x);
  const Tensor y = torch::randn({5, 6});
  EXPECT_TRUE(agree(outer(y), torch::relu(net(y))));
  EXPECT_TRUE(ran_compiled(outer, 2));
  EXPECT_TRUE(ran_compiled(inner, 1));
}

TEST_F(AsAModule, CloneHasWeightsOfItsOwnAndTracesNewShapes) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  Compiled copy(std::dynamic_pointer_cast<CompiledImpl>(fast->clone()));
  const Tensor x = torch::randn({2, 6});
  const Tensor before = net(x);
  net->head->weight.zero_();
  EXPECT_TRUE(agree(copy(x), before));
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(ran_compiled(copy, 1));
}

TEST_F(AsAModule, CloneOfAModuleThatCannotBeClonedRunsFromItsTraces) {
  Normalised net = in_eval_mode(Normalised());
  Compiled fast = compile(net);
  fast(torch::randn({2, 6}));
  Compiled copy(std::dynamic_pointer_cast<CompiledImpl>(fast->clone()));
  const Tensor x = torch::randn({2, 6});
  const Tensor before = net(x);
  net->head->weight.zero_();
  EXPECT_EQ(original(copy), nullptr);
  EXPECT_TRUE(agree(copy(x), before));
  EXPECT_TRUE(ran_compiled(copy, 1));
}

TEST_F(AsAModule, IsClonedAsTheChildOfACloneableModule) {
  struct Parent : torch::nn::Cloneable<Parent> {
    Parent() { Parent::reset(); }
    void reset() override { child = register_module("child", compile(Mlp())); }
    Compiled child{nullptr};
  };
  const auto parent = std::make_shared<Parent>();
  const auto copy = std::dynamic_pointer_cast<Parent>(parent->clone());
  const Tensor x = torch::randn({2, 6});
  EXPECT_TRUE(agree(copy->child(x), parent->child(x)));
  EXPECT_FALSE(copy->parameters()[0].is_alias_of(parent->parameters()[0]));
}

TEST_F(AsAModule, FlattensNestedResults) {
  torch::nn::LSTM lstm(torch::nn::LSTMOptions(4, 5).num_layers(2));
  Compiled fast = compile(in_eval_mode(lstm));
  fast->run({torch::randn({3, 2, 4})});
  const Tensor x = torch::randn({3, 2, 4});
  const Tensors outputs = fast->run({x});
  const auto [sequence, last] = lstm(x);
  ASSERT_EQ(outputs.size(), 3);
  EXPECT_TRUE(agree(outputs[0], sequence));
  EXPECT_TRUE(agree(outputs[2], std::get<1>(last)));
  EXPECT_TRUE(ran_compiled(fast, 2));
  EXPECT_EQ(fast->signatures().at(0).outputs, (std::vector<std::string>{"0", "1.0", "1.1"}));
  EXPECT_TRUE(mentions(message_of<Error>([&] { fast(x); }), "Call run instead"));
}

TEST_F(AsAModule, WrapsACallableThatTakesAndGivesVectors) {
  Compiled fast = compile([](const Tensors& parts) { return torch::cat(parts).chunk(2); });
  fast->run({torch::randn({2}), torch::randn({4})});
  const Tensors parts{torch::randn({2}), torch::randn({4})};
  EXPECT_TRUE(agree(fast->run(parts).at(1), parts[1].slice(0, 1)));
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(AsAModule, RejectsAWrongCountOfInputsAndBadOptions) {
  Compiled fast = compile(Mlp());
  EXPECT_TRUE(
      mentions(message_of<InputMismatch>([&] { fast->run({torch::ones({6}), torch::ones({6})}); }), "2 tensors"));
  EXPECT_TRUE(mentions(message_of<Error>([] { compile(Mlp(), {.max_plans = 0}); }), "max_plans"));
  EXPECT_TRUE(mentions(message_of<Error>([] { compile(Mlp(), {.threads = -1}); }), "threads"));
}

TEST_F(AsAModule, WarmUpCompilesAndLeavesNoMark) {
  const Normalised net;
  Compiled fast = compile_pure(net);
  const Tensor x = torch::randn({4, 6});
  const Tensor generator_before = at::detail::getDefaultCPUGenerator().get_state();
  fast->warm_up({x});
  EXPECT_EQ(net->norm->num_batches_tracked.item<int>(), 0);
  EXPECT_TRUE(torch::equal(net->norm->running_mean, torch::zeros({8})));
  EXPECT_TRUE(torch::equal(at::detail::getDefaultCPUGenerator().get_state(), generator_before));
  EXPECT_EQ(explain(fast).compilations, 1);

  fast(x);
  EXPECT_TRUE(ran_compiled(fast, 1));
  EXPECT_EQ(explain(fast).compilations, 1);
}

TEST_F(AsAModule, ExplainsItselfToAPerson) {
  Compiled fast = compile(in_eval_mode(Mlp()));
  fast(torch::randn({4, 6}));
  const std::string text = c10::str(explain(fast));
  EXPECT_TRUE(mentions(text, "MlpImpl: 1 compiled call, 0 fallback calls, 1 trace, 1 compilation"));
  EXPECT_TRUE(mentions(text, "(float32[4, 6]) in eval mode"));
  EXPECT_TRUE(mentions(text, "aten::tanh x1"));
}

}  // namespace
}  // namespace kiln::testing
