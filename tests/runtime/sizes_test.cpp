#include <random>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using VaryingSizes = WrapperTest;

Tensor pooled_scores(const Tensor& x, const Tensor& mask) {
  const Tensor scores = (x.matmul(x.transpose(1, 2)) + mask.unsqueeze(1)).softmax(-1);
  return scores.matmul(x).reshape({x.size(0) * x.size(1), 4}).tanh();
}

Tensors sequences(std::int64_t batch, std::int64_t length) {
  return {torch::randn({batch, length, 4}), torch::randn({batch, length})};
}

const std::vector<DynamicSize> batch_and_length{{"batch", 1, 5, {{0, 0}, {1, 0}}}, {"length", 1, 12, {{0, 1}, {1, 1}}}};

TEST_F(VaryingSizes, AFewPlansServeSizesThatWereNotDeclared) {
  for (Compiled fast : {compile(Binary(pooled_scores)), compile_pure(Binary(pooled_scores))}) {
    Report settled;
    for (std::int64_t call = 0; call < 60; ++call) {
      if (call == 10) settled = explain(fast);
      const Tensors inputs = sequences(2 + call % 7, 2 + call);
      EXPECT_TRUE(agree(fast->run(inputs)[0], pooled_scores(inputs[0], inputs[1]))) << call;
    }
    EXPECT_EQ(explain(fast).compilations, settled.compilations) << explain(fast);
    EXPECT_EQ(explain(fast).compiled_calls, settled.compiled_calls + 50) << explain(fast);
    const Tensors seen = sequences(2 + 5, 2 + 5);
    EXPECT_TRUE(agree(without_original(fast)->run(seen)[0], pooled_scores(seen[0], seen[1])));
  }
}

TEST_F(VaryingSizes, DeclaredSizesAreAllInTheFile) {
  Compiled fast = compile(Binary(pooled_scores));
  fast->declare_dynamic_sizes(sequences(2, 3), batch_and_length);
  EXPECT_EQ(explain(fast).compilations, 0);
  Compiled loaded = without_original(fast);
  for (std::int64_t batch = 1; batch <= 5; ++batch) {
    for (std::int64_t length = 1; length <= 12; ++length) {
      const Tensors inputs = sequences(batch, length);
      EXPECT_TRUE(agree(loaded->run(inputs)[0], pooled_scores(inputs[0], inputs[1])));
    }
  }
  EXPECT_TRUE(ran_compiled(loaded, 60));
  EXPECT_EQ(explain(loaded).compilations, 4);
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { loaded->run(sequences(2, 13)); }), "length from 1 to 12"));
}

TEST_F(VaryingSizes, DeclaringLeavesStateAndTheGeneratorAlone) {
  const Counter counter = in_eval_mode(Counter());
  const Tensor example = torch::ones({3, 2});
  torch::manual_seed(1);
  compile(counter)->declare_dynamic_sizes({example}, {{"width", 1, 9, {{0, 1}}}});
  compile(Unary([](const Tensor& x) {
    return x.mul_(2) + torch::rand_like(x);
  }))->declare_dynamic_sizes({example}, {{"width", 1, 9, {{0, 1}}}});
  const Tensor next = torch::rand({2});
  torch::manual_seed(1);
  EXPECT_TRUE(next.equal(torch::rand({2})));
  EXPECT_EQ(counter->count.item<float>(), 0);
  EXPECT_TRUE(example.eq(1).all().item<bool>());
}

TEST_F(VaryingSizes, ADeclarationThatContradictsItselfIsNamed) {
  const auto error_of = [](const std::vector<DynamicSize>& sizes) {
    return message_of<Error>([&] { compile(Binary(pooled_scores))->declare_dynamic_sizes(sequences(2, 3), sizes); });
  };
  EXPECT_TRUE(mentions(error_of({{"length", 1, 9, {{1, 2}}}}), "dimension 2 of input 1, which the example lacks"));
  EXPECT_TRUE(mentions(error_of({{"length", 4, 9, {{0, 1}}}}), "is 3 in the example"));
  EXPECT_TRUE(mentions(error_of({{"length", 1, 9, {{0, 1}, {1, 0}}}}), "differs from its first"));
  EXPECT_TRUE(mentions(error_of({{"batch", 1, 999, {{0, 0}}}, {"length", 1, 999, {{0, 1}}}}), "at most at 32768"));
  EXPECT_TRUE(mentions(error_of({{"length", 2, 99, {{0, 1}}}}), "it fails"));
}

TEST_F(VaryingSizes, ASpecialCaseAtARandomSizeGetsATraceOfItsOwn) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    const auto batch = static_cast<std::int64_t>(1 + random() % 5);
    const auto length = static_cast<std::int64_t>(1 + random() % 12);
    const Binary function = [=](const Tensor& x, const Tensor& mask) {
      const bool is_special = x.size(1) == length && (seed % 2 == 0 || x.size(0) == batch);
      const Tensor y = pooled_scores(x, mask);
      if (seed / 2 == 0) return is_special ? y.sin() : y;
      if (seed / 2 == 1) return y * (is_special ? 3 : 2);
      if (seed / 2 == 2) return y * (is_special ? 0.5 : 0.25);
      return y.slice(1, is_special ? 0 : 1, is_special ? 2 : 3) + 1;
    };
    Compiled fast = compile(function, {.assume_pure = seed % 3 == 0});
    fast->declare_dynamic_sizes(sequences(2, 3), batch_and_length);
    Compiled loaded = without_original(fast);
    for (const Tensors& inputs :
         {sequences(3, 1 + length % 12), sequences(batch, length), sequences(1 + batch % 5, length)}) {
      EXPECT_TRUE(agree(fast->run(inputs)[0], function(inputs[0], inputs[1]))) << seed;
      EXPECT_TRUE(agree(loaded->run(inputs)[0], function(inputs[0], inputs[1]))) << seed;
    }
    EXPECT_TRUE(ran_compiled(loaded, 3)) << seed;
  }
}

}  // namespace
}  // namespace kiln::testing
