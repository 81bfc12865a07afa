#include <future>
#include <mutex>
#include <random>
#include <thread>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using Following = WrapperTest;

/// Calls both on new values often enough for every segment to have a plan, and then once more, which must run one.
void expect_follows(Compiled& fast, const Unary& eager, c10::IntArrayRef sizes = {2, 6}) {
  std::int64_t followed_before_last = 0;
  for (int call = 0; call < 5; ++call) {
    followed_before_last = explain(fast).followed_calls;
    const Tensor x = torch::randn(sizes);
    EXPECT_TRUE(agree(fast(x), eager(x))) << "in call " << call;
  }
  EXPECT_EQ(explain(fast).followed_calls, followed_before_last + 1) << explain(fast);
}

/// `make` gives the model twice over, in case it has state.
Compiled expect_follows(const std::function<Unary()>& make) {
  Compiled fast = compile(make());
  expect_follows(fast, make());
  return fast;
}

double global_gain = 1;

struct Tunable : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    Tensor h = leaky(fc(x)) / temperature * global_gain;
    for (const double shift : shifts) h = h + shift;
    return activation == "tanh" ? h.tanh() : h.sigmoid();
  }

  torch::nn::Linear fc = register_module("fc", torch::nn::Linear(6, 5));
  torch::nn::LeakyReLU leaky = register_module("leaky", torch::nn::LeakyReLU());
  double temperature = 1;
  std::string activation = "tanh";
  std::vector<double> shifts{0.5};
};

TEST_F(Following, EveryKindOfStateIsFollowedAndSaved) {
  const auto net = std::make_shared<Tunable>();
  net->eval();
  const Unary eager = [&](const Tensor& x) { return net->forward(x); };
  Compiled fast = compile(net, {.strict = true});
  const std::vector<std::function<void()>> changes{
      [] {},
      [&] { net->temperature = 0.25; },
      [&] { net->activation = "sigmoid"; },
      [&] { net->shifts.push_back(-2); },
      [&] { net->leaky->options.negative_slope(0.7); },
      [] { global_gain = 3; },
      [&] { net->fc->weight = torch::randn({5, 6}); },
  };
  for (const auto& change : changes) {
    change();
    expect_follows(fast, eager);
    const Tensor x = torch::randn({2, 6});
    EXPECT_TRUE(agree(without_original(fast)(x), eager(x)));
  }
  global_gain = 1;
  EXPECT_EQ(warnings, std::vector<std::string>());
  EXPECT_EQ(explain(fast).fallback_calls, 0);
}

TEST_F(Following, AChangeSeenAtOneSizeRenewsTheTracesOfAll) {
  const auto net = std::make_shared<Tunable>();
  Compiled fast = compile(net);
  fast->declare_dynamic_batch({torch::randn({2, 6})}, {.max = 8});
  fast(torch::randn({9, 6}));
  fast(torch::randn({3, 1, 6}));
  fast(torch::randn({4, 1, 6}));
  net->temperature = 4;
  fast(torch::randn({3, 1, 6}));
  Compiled bare = without_original(fast);
  for (const Tensor& x : {torch::randn({3, 1, 6}), torch::randn({4, 1, 6}), torch::randn({7, 6})}) {
    EXPECT_TRUE(agree(bare(x), net->forward(x)));
  }
}

TEST_F(Following, TheModeOfACapturedModuleIsFollowed) {
  Normalised net;
  net->dropout->options.p(0);
  Compiled fast = compile(Unary([&](const Tensor& x) { return net(x); }));
  for (int call = 0; call < 3; ++call) fast(torch::randn({4, 6}));
  EXPECT_EQ(net->norm->num_batches_tracked.item<int>(), 3);
  net->eval();
  const Tensor mean = net->norm->running_mean.clone();
  expect_follows(fast, [&](const Tensor& x) { return net(x); }, {4, 6});
  EXPECT_TRUE(torch::equal(net->norm->running_mean, mean));
}

TEST_F(Following, ACounterBecomesAParameterAndIsNeverSaved) {
  Compiled fast = expect_follows([] { return [step = 0](const Tensor& x) mutable { return (x * ++step).sin() + 1; }; });
  EXPECT_EQ(explain(fast).compilations, 2);
  EXPECT_THROW(without_original(fast)(torch::randn({2, 6})), InputMismatch);
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], "changed with each of its latest calls"));
  const Tensor x = torch::randn({2, 6});
  EXPECT_TRUE(agree(fast(x), (x * 6).sin() + 1));
}

TEST_F(Following, ASaveDoesNotRunAModelThatStaysTheSame) {
  int calls = 0;
  Compiled fast = compile(Unary([&](const Tensor& x) { return ++calls, x.exp() + 1; }));
  for (int call = 0; call < 3; ++call) fast(torch::randn({3}));
  const Tensor x = torch::randn({3});
  EXPECT_TRUE(agree(without_original(fast)(x), x.exp() + 1));
  EXPECT_EQ(calls, 3);
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(Following, ACoinIsFlippedOnEveryCall) {
  const auto make = [](unsigned seed) {
    return Unary(
        [coin = std::mt19937(seed)](const Tensor& x) mutable { return coin() % 2 == 0 ? x.cos() * 2 : x.cos() - x; });
  };
  Compiled fast = compile(make(7));
  const Unary eager = make(7);
  for (int round = 0; round < 4; ++round) expect_follows(fast, eager);
  EXPECT_EQ(explain(fast).compilations, 2);
}

TEST_F(Following, EveryWayToATensorsMemoryFindsItsElements) {
  const std::vector<std::function<float(const Tensor&)>> reads{
      [](const Tensor& h) { return h.const_data_ptr<float>()[1]; },
      [](const Tensor& h) { return static_cast<const float*>(h.const_data_ptr())[1]; },
      [](const Tensor& h) { return h.accessor<const float, 2>()[0][1]; },
      [](const Tensor& h) { return h.data_ptr<float>()[1]; },
      [](const Tensor& h) { return static_cast<const float*>(h.storage().data())[1]; },
      [](const Tensor& h) { return h.variable_data().const_data_ptr<float>()[1]; },
      [](const Tensor& h) { return std::async(std::launch::async, [&] { return h[0][1].item<float>(); }).get(); },
  };
  for (const auto& read : reads) {
    int runs = 0;
    // The read begins only once the ops around it have a plan, and is of a result that this plan would not store.
    const auto make = [&] {
      return Unary([&, calls = 0](const Tensor& x) mutable {
        ++runs;
        const Tensor h = x.sin();
        const Tensor y = h * 2 + 1;
        return ++calls > 3 ? y * read(h) : y;
      });
    };
    Compiled fast = compile(make());
    const Unary eager = make();
    expect_follows(fast, eager);
    expect_follows(fast, eager);
    EXPECT_EQ(runs, 20);
  }
}

TEST_F(Following, AnOperandThatIsOverwrittenLaterIsReadInTime) {
  const Tensor scratch = torch::zeros({6});
  float* taken_earlier = scratch.data_ptr<float>();
  std::array<float, 6> array{};
  const Tensor borrowed = torch::from_blob(array.data(), {6});
  const std::vector<std::pair<Tensor, std::function<void(float)>>> ways{
      {scratch, [&](float value) { scratch.fill_(value); }},
      {scratch, [&](float value) { scratch.data_ptr<float>()[2] = value; }},
      {scratch, [&](float value) { std::thread([&] { scratch.fill_(value); }).join(); }},
      {scratch, [&](float value) { taken_earlier[2] = value; }},
      {borrowed, [&](float value) { array.fill(value); }},
  };
  for (const auto& way : ways) {
    expect_follows([&] {
      return [&](const Tensor& x) {
        way.second(1);
        const Tensor first = x * way.first;
        way.second(2);
        return (first + x * way.first).tanh();
      };
    });
  }
}

TEST_F(Following, AnErrorOnValuesComesFromItsOwnOp) {
  const Tensor table = torch::randn({4, 6});
  const Unary model = [&](const Tensor& x) {
    const Tensor h = x.cos();
    try {
      return h + torch::embedding(table, (x.select(1, 0) * 2).abs().to(torch::kLong));
    } catch (const c10::Error&) {
      return h * -1;
    }
  };
  Compiled fast = compile(model);
  for (const double value : {0.1, 0.6, 1.1, 9.0, 0.6, 9.0, 9.0, 1.6}) {
    const Tensor x = torch::full({2, 6}, value);
    EXPECT_TRUE(agree(fast(x), model(x)));
  }
  EXPECT_GE(explain(fast).followed_calls, 5);
}

TEST_F(Following, ResultsHaveEagersViewsAndVersions) {
  const auto model = [](const Tensor& x) {
    const Tensor h = x + 1;
    const Tensor row = h.t()[2];
    row.mul_(3);
    return Tensors{h, row, h.detach(), h.contiguous()};
  };
  Compiled fast = compile(std::function<Tensors(Tensor)>(model));
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({2, 6});
    const Tensors got = fast->run({x});
    const Tensors expected = model(x);
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(agree(got[i], expected[i]));
      EXPECT_EQ(got[i].strides(), expected[i].strides());
      EXPECT_EQ(got[i]._version(), expected[i]._version());
      EXPECT_EQ(got[i].is_view(), expected[i].is_view());
      EXPECT_TRUE(got[i].is_alias_of(got[0]));
    }
    EXPECT_TRUE(got[3].is_same(got[0]));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(Following, ARecurrentMemberIsKept) {
  Mlp net;
  const Compiled fast = expect_follows([&] {
    return [net, state = torch::zeros({2, 3})](const Tensor& x) mutable { return state = (net(x) + state).tanh(); };
  });
  EXPECT_LE(explain(fast).compilations, 2);
}

TEST_F(Following, AWarmUpCompilesEverySegment) {
  Mlp net;
  const Unary model = [&](const Tensor& x) {
    const Tensor h = net(x);
    return h.abs().max().item<double>() > 100 ? h : h.sigmoid() * 2;
  };
  Compiled fast = compile(model, {.compile_on_call = false});
  fast->warm_up({torch::randn({2, 6})});
  EXPECT_EQ(explain(fast).compilations, 2);
  expect_follows(fast, model);
  EXPECT_TRUE(ran_compiled(fast, 5));
}

TEST_F(Following, ADeclaredBatchNeedsNoPlanForEachSize) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net, {.strict = true, .compile_on_call = false});
  fast->declare_dynamic_batch({torch::randn({4, 6})}, {.max = 40});
  fast->warm_up();
  for (int round = 0; round < 2; ++round) {
    for (const int rows : {1, 2, 3, 7, 16, 33, 40}) {
      const Tensor x = torch::randn({rows, 6});
      EXPECT_TRUE(agree(fast(x), net(x)));
    }
  }
  EXPECT_TRUE(ran_compiled(fast, 14));
  EXPECT_EQ(explain(fast).compilations, 2);
}

TEST_F(Following, AReloadUnderTheModelsOwnLockTearsNoCall) {
  const torch::nn::Linear first(6, 6);
  const torch::nn::Linear second(6, 6);
  std::mutex mutex;
  const auto load = [&](double value) {
    const torch::NoGradGuard no_grad;
    const std::lock_guard lock(mutex);
    for (const auto& layer : {first, second}) {
      layer->weight.fill_(value);
      layer->bias.zero_();
    }
  };
  load(1);
  // The lock ends before the last op does.
  Compiled fast = compile(Unary([&](const Tensor& x) {
    std::unique_lock lock(mutex);
    const Tensor y = second.ptr()->forward(first.ptr()->forward(x));
    lock.unlock();
    return y / 36;
  }));
  std::atomic<bool> is_done = false;
  std::thread reloader([&] {
    for (int round = 0; !is_done; ++round) {
      load(round % 2 == 0 ? -1 : 1);
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  });
  int torn = 0;
  for (int call = 0; call < 2000; ++call) torn += agree(fast(torch::ones({1, 6})), torch::ones({1, 6})) ? 0 : 1;
  is_done = true;
  reloader.join();
  EXPECT_EQ(torn, 0);
  EXPECT_GT(explain(fast).followed_calls, 0);
}

TEST_F(Following, EightThreadsCallOneWrapper) {
  Mlp net = in_eval_mode(Mlp());
  std::atomic<int> runs = 0;
  const auto compute = [&](const Tensor& x) {
    const Tensor h = net(x);
    return h.sum().item<double>() > 0 ? h * x.size(0) : (h - h.max().item<double>()).exp();
  };
  Compiled fast = compile(Unary([&](const Tensor& x) { return ++runs, compute(x); }));
  std::vector<std::future<int>> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      const torch::NoGradGuard no_grad;
      int wrong = 0;
      for (int call = 0; call < 100; ++call) {
        const Tensor x = torch::randn({1 + (thread + call) % 2, 6}) * 3;
        wrong += agree(fast(x), compute(x)) ? 0 : 1;
      }
      return wrong;
    }));
  }
  for (auto& thread : threads) EXPECT_EQ(thread.get(), 0);
  EXPECT_EQ(runs, 800);
  EXPECT_GT(explain(fast).followed_calls, 700);
}

TEST_F(Following, AProgramThatCannotGainIsLeftAlone) {
  const Unary model = [](Tensor x) {
    for (int step = 0; step < 20; ++step) x = x * (x[0].item<double>() > 1e9 ? 2 : 1);
    return x;
  };
  Compiled fast = compile(model);
  for (int call = 0; call < 100; ++call) {
    const Tensor x = torch::randn({3});
    EXPECT_TRUE(agree(fast(x), x));
  }
  EXPECT_GT(explain(fast).fallback_calls, 70);
  EXPECT_TRUE(mentions(explain(fast).fallback_reasons.back(), "does not pay"));
}

TEST_F(Following, GradientsFollowAMemberThatChanges) {
  const auto net = std::make_shared<Tunable>();
  net->eval();
  Compiled fast = compile(net, {.strict = true});
  const torch::AutoGradMode gradients(true);
  for (const double temperature : {1.0, 2.0, 3.0}) {
    net->temperature = temperature;
    const Tensor x = torch::randn({2, 6});
    EXPECT_TRUE(agree(torch::autograd::grad({fast(x).sum()}, {net->fc->weight})[0],
                      torch::autograd::grad({net->forward(x).sum()}, {net->fc->weight})[0]));
  }
  EXPECT_EQ(explain(fast).compiled_backward_passes, 2);
}

TEST_F(Following, AssumePureSkipsTheCode) {
  int runs = 0;
  Compiled fast = compile(Unary([&](const Tensor& x) { return ++runs, x.exp(); }), {.assume_pure = true});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({3});
    EXPECT_TRUE(agree(fast(x), x.exp()));
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
  EXPECT_EQ(explain(fast).followed_calls, 0);
  EXPECT_EQ(runs, 1);
}

}  // namespace
}  // namespace kiln::testing
