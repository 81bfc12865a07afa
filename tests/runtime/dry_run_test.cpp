#include <set>
#include <thread>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using DryRuns = WrapperTest;

struct LateMaskImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    if (!mask.defined()) mask = torch::full({3, 3}, -9.0).triu_(1);
    return x + mask;
  }
  Tensor mask;
};
TORCH_MODULE(LateMask);

struct LateLayerImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    if (!layer) layer = register_module("layer", torch::nn::Linear(x.size(1), 3));
    return layer(x);
  }
  torch::nn::Linear layer{nullptr};
};
TORCH_MODULE(LateLayer);

/// It takes its shift from its first batch, and remembers that in a plain member.
struct CentredImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    if (!std::exchange(has_shift, true)) shift.copy_(x.mean(0));
    return x - shift;
  }
  Tensor shift = register_buffer("shift", torch::zeros({3}));
  bool has_shift = false;
};
TORCH_MODULE(Centred);

struct DelayImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor sum = x + past;
    past.copy_(x);
    return sum;
  }
  Tensor past = register_buffer("past", torch::zeros({3, 3}));
};
TORCH_MODULE(Delay);

using Preparation = std::function<void(Compiled&, const Tensor&)>;
const std::vector<Preparation> kPreparations{
    [](Compiled& fast, const Tensor& example) { fast->warm_up({example}); },
    [](Compiled& fast, const Tensor& example) { fast->declare_dynamic_batch({example}, {.max = 8}); }};

/// The wrapper, its original and its file must all give what `twin` does.
template <typename Holder>
void expect_all_like(Compiled& fast, Holder& net, Holder& twin) {
  const Tensor x = torch::randn({3, 3});
  EXPECT_TRUE(agree(fast(x), twin(x)));
  EXPECT_TRUE(ran_compiled(fast, 1));
  EXPECT_TRUE(agree(net(x), twin(x)));
  Compiled bare = without_original(fast);
  EXPECT_TRUE(agree(bare(x), twin(x)));
}

TEST_F(DryRuns, ACacheThatIsBuiltInPlaceKeepsItsValues) {
  LateMask net = in_eval_mode(LateMask());
  LateMask twin;
  Compiled fast = compile(net);
  fast->warm_up({torch::randn({3, 3})});
  expect_all_like(fast, net, twin);
}

TEST_F(DryRuns, ALayerThatIsMadeOnFirstUseIsAsAfterOneEagerCall) {
  for (const Preparation& prepare : kPreparations) {
    const Tensor example = torch::randn({3, 3});
    LateLayer net = in_eval_mode(LateLayer());
    LateLayer twin;
    torch::manual_seed(1);
    twin(example);
    const Tensor next_draw = torch::rand({4});

    Compiled fast = compile(net);
    torch::manual_seed(1);
    prepare(fast, example);
    EXPECT_TRUE(agree(torch::rand({4}), next_draw));
    expect_all_like(fast, net, twin);
  }
}

TEST_F(DryRuns, ALayerThatInitialisesItselfFromItsFirstBatchIsAsAfterOneEagerCall) {
  for (const Preparation& prepare : kPreparations) {
    const Tensor example = torch::randn({3, 3});
    Centred net = in_eval_mode(Centred());
    Centred twin;
    twin(example);
    Compiled fast = compile(net);
    prepare(fast, example);
    expect_all_like(fast, net, twin);
  }
}

TEST_F(DryRuns, TheExampleDoesNotReachTheFirstRealCall) {
  Delay twin;
  Compiled fast = compile(in_eval_mode(Delay()));
  fast->warm_up({torch::randn({3, 3})});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({3, 3});
    EXPECT_TRUE(agree(fast(x), twin(x)));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(DryRuns, NoDrawOfAnotherThreadIsRepeated) {
  const Unary model = [](const Tensor& x) {
    const Tensor kept = torch::dropout(x, 0.5, /*train=*/true);
    return x.sum().gt(0).item<bool>() ? kept + 1 : kept - 1;
  };
  Compiled fast = compile(model);
  std::vector<std::int64_t> draws;
  {
    const std::jthread drawing([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) draws.push_back(torch::randint(std::int64_t{1} << 62, {}).item<std::int64_t>());
    });
    for (int call = 0; call < 200; ++call) {
      const Tensor x = torch::full({4096}, call % 2 == 0 ? 1.0 : -1.0);
      call % 20 == 0 ? fast->warm_up({x}) : static_cast<void>(fast(x));
    }
  }
  EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), draws.size());
  EXPECT_GT(explain(fast).compiled_calls, 150);
}

}  // namespace
}  // namespace kiln::testing
