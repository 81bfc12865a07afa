#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using Effects = WrapperTest;

TEST_F(Effects, WritesToSeparateIdenticalAndOverlappingArgumentsEndAsInEager) {
  const Binary model = [](const Tensor& a, const Tensor& b) {
    const Tensor before = b * 10;
    a.add_(1);
    return before + b;
  };
  Compiled fast = compile_pure(model);
  Compiled bare;
  using Starts = std::pair<int, int>;
  const auto check = [&](Compiled& wrapper) {
    for (const auto& [first, second] : {Starts{0, 4}, {0, 0}, {0, 2}, {2, 0}, {1, 3}, {4, 0}}) {
      const Tensor memory = torch::randn({8});
      const Tensor eager_memory = memory.clone();
      const Tensor expected = model(eager_memory.narrow(0, first, 4), eager_memory.narrow(0, second, 4));
      EXPECT_TRUE(agree(wrapper->run({memory.narrow(0, first, 4), memory.narrow(0, second, 4)})[0], expected));
      EXPECT_TRUE(agree(memory, eager_memory));
    }
    const Tensor x = torch::randn({4});
    const Tensor eager_x = x.clone();
    EXPECT_TRUE(agree(wrapper->run({x, x})[0], model(eager_x, eager_x)));
    EXPECT_TRUE(agree(x, eager_x));
  };
  check(fast);
  check(fast);
  EXPECT_EQ(explain(fast).traces, 5);
  EXPECT_TRUE(ran_compiled(fast, 9));
  bare = without_original(fast);
  check(bare);
  check(bare);
  EXPECT_TRUE(ran_compiled(bare, 9));
}

TEST_F(Effects, AnArgumentThatOverlapsAWrittenBufferIsNoticed) {
  Counter net;
  Compiled fast = compile(net);
  fast(torch::ones({}));
  fast(torch::ones({}));
  EXPECT_EQ(fast(net->count.alias()).item<int>(), 9);
}

TEST_F(Effects, AWriteMovesTheVersionCounter) {
  Compiled fast = compile_pure(Unary([](const Tensor& x) { return x.mul_(2); }));
  fast(torch::ones({3}));
  const Tensor x = torch::ones({3});
  const std::int64_t before = x._version();
  EXPECT_TRUE(fast(x).is_same(x));
  EXPECT_GT(x._version(), before);
  EXPECT_TRUE(ran_compiled(fast, 1));
}

TEST_F(Effects, WritingToAnInferenceTensorOutsideItsModeIsEagersError) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x.mul_(2); }));
  fast(torch::ones({3}));
  const Tensor x = [] {
    const torch::InferenceMode inference;
    return torch::ones({3});
  }();
  EXPECT_TRUE(mentions(message_of<c10::Error>([&] { fast(x); }), "inference tensor"));
}

TEST_F(Effects, ACounterGoesOnThroughTracingSavingAndLoading) {
  Compiled fast = compile_pure(in_eval_mode(Counter()));
  const Tensor one = torch::ones({2});
  EXPECT_TRUE(agree(fast(one), one));
  EXPECT_TRUE(agree(fast(one), one * 2));
  Compiled bare = without_original(fast);
  EXPECT_TRUE(agree(bare(one), one * 3));
  EXPECT_TRUE(agree(bare(one), one * 4));
  EXPECT_TRUE(agree(fast(one), one * 3));
  EXPECT_TRUE(ran_compiled(fast, 2));
  EXPECT_TRUE(ran_compiled(bare, 1));
}

TEST_F(Effects, StatisticsAndDropoutFollowEagerInTrainingMode) {
  const Normalised net;
  Normalised eager = twin_of(net);
  Compiled fast = compile_pure(net);
  for (int step = 0; step < 3; ++step) {
    const Tensor x = torch::randn({16, 6});
    torch::manual_seed(step);
    const Tensor expected = eager(x);
    const Tensor next_draw = torch::rand({3});
    torch::manual_seed(step);
    EXPECT_TRUE(agree(fast(x), expected));
    EXPECT_TRUE(torch::equal(torch::rand({3}), next_draw));
  }
  for (const auto& buffer : eager->named_buffers()) EXPECT_TRUE(agree(net->named_buffers()[buffer.key()], *buffer));
  EXPECT_TRUE(ran_compiled(fast, 2));

  const Tensor x = torch::randn({16, 6});
  EXPECT_TRUE(agree(in_eval_mode(fast)(x), in_eval_mode(eager)(x)));
}

TEST_F(Effects, OutputsAreTheCallersOwnAndAliasAsInEager) {
  Compiled fast = compile([](const Tensor& x) {
    const Tensor y = x + 1;
    return Tensors{y, y, y.t(), x[1], x};
  });
  Tensors earlier;
  Tensor earlier_values;
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({2, 3});
    const Tensors outputs = fast->run({x});
    EXPECT_TRUE(outputs[1].is_same(outputs[0]));
    EXPECT_TRUE(outputs[2].is_alias_of(outputs[0]));
    EXPECT_EQ(outputs[3].const_data_ptr(), x[1].const_data_ptr());
    EXPECT_TRUE(outputs[4].is_same(x));
    EXPECT_TRUE(agree(outputs[2], (x + 1).t()));
    EXPECT_TRUE(earlier.empty() || agree(earlier[0], earlier_values));
    earlier = outputs;
    earlier_values = x + 1;
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(Effects, TensorsBuiltInsideTheModelAreFreshOnEveryCall) {
  using torch::indexing::Slice;
  const Unary model = [](const Tensor& x) {
    Tensor out = torch::empty({2, 3});
    out.index_put_({0}, torch::tensor({1.F, 2.F, 3.F}).add_(x));
    out.index_put_({1, Slice()}, 7);
    Tensor resized = torch::empty({0});
    torch::mul_out(resized, out, x.data());
    return resized.t_().unsqueeze_(0) + torch::zeros({2}, torch::requires_grad());
  };
  Compiled fast = compile_pure(model);
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({3});
    EXPECT_TRUE(agree(fast(x), model(x)));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(Effects, AModelThatThrowsOnItsFirstCallWorksOnTheNext) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  EXPECT_TRUE(mentions(message_of<c10::Error>([&] { fast(torch::randn({2, 5})); }), "cannot be multiplied"));
  const Tensor x = torch::randn({2, 6});
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(ran_compiled(fast, 1));
}

TEST_F(Effects, ALaterErrorIsEagersOwnAndLeavesTheWrapperWorking) {
  torch::nn::Embedding table(5, 3);
  Compiled fast = compile_pure(in_eval_mode(table), {.strict = true});
  fast(torch::tensor({0, 1}));
  Compiled bare = without_original(fast);
  for (Compiled model : {fast, bare}) {
    model(torch::tensor({2, 3}));
    EXPECT_THROW(model(torch::tensor({0, 5})), c10::IndexError);
    EXPECT_TRUE(agree(model(torch::tensor({4, 2})), table(torch::tensor({4, 2}))));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
  EXPECT_TRUE(ran_compiled(bare, 2));
}

TEST_F(Effects, IntegerDivisionByZeroThrowsAfterTheWritesBeforeIt) {
  Compiled fast = compile(Binary([](const Tensor& a, const Tensor& b) { return torch::floor_divide(a.add_(1), b); }));
  fast->run({torch::tensor({4, 6}), torch::tensor({2, 3})});
  const Tensor a = torch::tensor({4, 6});
  EXPECT_THROW(fast->run({a, torch::tensor({2, 0})}), c10::Error);
  EXPECT_TRUE(agree(a, torch::tensor({5, 7})));
}

}  // namespace
}  // namespace kiln::testing
