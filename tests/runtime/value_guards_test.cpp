#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using ValueGuards = WrapperTest;

Tensor branch_on_sign(const Tensor& x) { return x.sum().gt(0).item<bool>() ? x * 2 : x - 1; }
Tensor positive() { return torch::rand({4}) + 0.1; }

TEST_F(ValueGuards, EachSideIsTracedOnceAndBothAreSaved) {
  Compiled fast = compile_pure(Unary(branch_on_sign));
  const auto check_both_sides = [](Compiled& model) {
    for (const int sign : {1, -1, -1, 1}) {
      const Tensor x = positive() * sign;
      EXPECT_TRUE(agree(model(x), branch_on_sign(x)));
    }
    EXPECT_TRUE(ran_compiled(model, 4));
    EXPECT_EQ(explain(model).compilations, 2);
  };
  check_both_sides(fast);
  Compiled bare = without_original(fast);
  check_both_sides(bare);
  EXPECT_TRUE(warnings.empty());
}

TEST_F(ValueGuards, SavingOneSideWarnsAndTheOtherThenThrows) {
  Compiled fast = compile(Unary(branch_on_sign));
  fast(positive());
  Compiled bare = without_original(fast);
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], "only one side"));
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { bare(-positive()); }), "side that was not saved"));
  const Tensor x = positive();
  EXPECT_TRUE(agree(bare(x), x * 2));
}

TEST_F(ValueGuards, ANumberThatAlwaysDiffersEndsTheTracing) {
  const Unary model = [](const Tensor& x) { return x / x.max().item<double>(); };
  Compiled fast = compile_pure(model);
  for (int call = 0; call < 30; ++call) {
    const Tensor x = positive();
    EXPECT_TRUE(agree(fast(x), model(x)));
  }
  EXPECT_EQ(explain(fast).traces, 6);
  EXPECT_TRUE(mentions(explain(fast).follow_reasons.at(0), "values that steer it"));
  EXPECT_EQ(explain(fast).followed_calls, 24);
}

TEST_F(ValueGuards, NegativeZeroAndNaNAreValuesOfTheirOwn) {
  Compiled fast = compile_pure(Unary([](const Tensor& x) { return torch::ones({1}) / x.item<double>(); }));
  for (const double value : {0.0, -0.0, std::nan(""), std::nan("")}) {
    EXPECT_TRUE(agree(fast(torch::full({}, value)), torch::ones({1}) / value));
  }
  EXPECT_EQ(explain(fast).traces, 3);
  EXPECT_TRUE(ran_compiled(fast, 4));
}

TEST_F(ValueGuards, SizesThatDependOnValuesAreGuardedWithAndWithoutTheOriginal) {
  const std::vector<Unary> selections{
      [](const Tensor& x) { return x.nonzero(); },
      [](const Tensor& x) { return x.index({x.gt(0)}); },
      [](const Tensor& x) { return x.masked_select(x.gt(0)); },
      [](const Tensor& x) { return torch::where(x.gt(0))[0]; },
      [](const Tensor& x) { return torch::arange(4).repeat_interleave(x.gt(0).to(torch::kLong)); },
  };
  for (const Unary& select : selections) {
    const Unary model = [&](const Tensor& x) {
      const Tensor chosen = select(x);
      return chosen.sum() * chosen.size(0);
    };
    Compiled fast = compile(model);
    const Tensor two = torch::tensor({0.F, 2.F, 0.F, 5.F});
    const Tensor other_two = torch::tensor({3.F, 0.F, 1.F, 0.F});
    const Tensor three = torch::tensor({1.F, 2.F, 0.F, 5.F});
    fast(two);
    Compiled bare = without_original(fast);
    EXPECT_TRUE(agree(fast(other_two), model(other_two)));
    EXPECT_TRUE(agree(fast(three), model(three)));
    EXPECT_TRUE(ran_compiled(fast, 3));
    EXPECT_THROW(bare(three), InputMismatch);
    EXPECT_TRUE(agree(bare(other_two), model(other_two)));
    EXPECT_THROW(bare(three), InputMismatch);
  }
}

TEST_F(ValueGuards, AViewPlacedByATensorFollowsIt) {
  Compiled fast = compile(Binary([](const Tensor& x, const Tensor& start) { return x.narrow(0, start, 2) * 2; }));
  const Tensor x = torch::randn({6});
  for (const int start : {1, 3, 1}) {
    EXPECT_TRUE(agree(fast->run({x, torch::tensor(start)})[0], x.narrow(0, start, 2) * 2));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(ValueGuards, AMissLeavesNoWriteAndNoDraw) {
  struct Eventful : torch::nn::Module {
    Tensor forward(const Tensor& x) {
      count.add_(1);
      const Tensor noise = torch::rand({4});
      return branch_on_sign(x) + noise;
    }
    Tensor count = register_buffer("count", torch::zeros({}));
  };
  const auto run_all = [](const Unary& model) {
    torch::manual_seed(3);
    Tensors outputs;
    for (const int sign : {-1, 1, -1, -1, 1}) outputs.push_back(model(torch::ones({4}) * sign));
    return torch::stack(outputs);
  };
  Eventful eager;
  const Tensor expected = run_all([&](const Tensor& x) { return eager.forward(x); });

  Compiled fast = compile_pure(std::make_shared<Eventful>());
  fast(torch::ones({4}));
  EXPECT_TRUE(agree(run_all(fast), expected));
  EXPECT_EQ(fast->buffers()[0].item<int>(), 6);
  EXPECT_TRUE(ran_compiled(fast, 4));

  Compiled bare = without_original(fast);
  EXPECT_TRUE(agree(run_all(bare), expected));
  EXPECT_EQ(bare->buffers()[0].item<int>(), 11);
  EXPECT_TRUE(ran_compiled(bare, 3));
}

}  // namespace
}  // namespace kiln::testing
