
#include <future>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

class Fallbacks : public WrapperTest {
 protected:
  /// `make` gives the model twice over, in case it has state. Each call must be eager's, and no trace be saved.
  void expect_original_runs(const std::function<Unary()>& make, const std::string& reason) {
    SCOPED_TRACE(reason);
    warnings.clear();
    const Unary eager = make();
    Compiled fast = compile(make());
    for (int call = 0; call < 4; ++call) {
      const Tensor memory = torch::randn({8}) * (call % 2 == 0 ? 1 : -1);
      const Tensor eager_x = memory.clone().narrow(0, call, 4);
      const Tensor x = memory.narrow(0, call, 4);
      EXPECT_TRUE(agree(fast(x), eager(eager_x)));
      EXPECT_TRUE(agree(x, eager_x));
    }
    EXPECT_TRUE(fell_back_because(fast, reason));
    EXPECT_EQ(explain(fast).compiled_calls, explain(fast).followed_calls);
    EXPECT_TRUE(warnings.empty());
    EXPECT_TRUE(without_original(fast)->signatures().empty());
    ASSERT_EQ(warnings.size(), 1);
    EXPECT_TRUE(mentions(warnings[0], reason));
  }
  void expect_original_runs(const Unary& model, const std::string& reason) {
    expect_original_runs(std::function<Unary()>([&] { return model; }), reason);
  }
};

TEST_F(Fallbacks, PointersIntoTensorsAreDetected) {
  expect_original_runs([](const Tensor& x) { return x * x.data_ptr<float>()[0]; }, "pointer");
  expect_original_runs([](const Tensor& x) { return x * torch::tensor(std::vector<float>{1, 2, 3, 4}); }, "pointer");
  expect_original_runs(
      [](const Tensor& x) {
        const Tensor y = x.exp();
        return x * y.accessor<float, 1>()[2];
      },
      "pointer");
  expect_original_runs(
      [](const Tensor& x) {
        const Tensor out = torch::zeros({1});
        *out.mutable_data_ptr<float>() = *x.const_data_ptr<float>();
        return out;
      },
      "pointer");
  expect_original_runs(
      [](const Tensor& x) {
        const Tensor out = x.clone();
        std::async(std::launch::async, [&] { out.data_ptr<float>()[0] *= 2; }).get();
        return out + 1;
      },
      "pointer");
}

TEST_F(Fallbacks, APointerIntoAWeightIsDetectedBeforeAnyOpUsesIt) {
  struct Peeking : torch::nn::Module {
    Tensor forward(const Tensor& x) { return x * gain.data_ptr<float>()[0]; }
    Tensor gain = register_parameter("gain", torch::ones({1}));
  };
  const auto net = std::make_shared<Peeking>();
  Compiled fast = compile(net);
  const Tensor x = torch::randn({3});
  fast(x);
  net->gain.fill_(4);
  EXPECT_TRUE(agree(fast(x), x * 4));
}

TEST_F(Fallbacks, TensorsOfUnseenOriginAreDetected) {
  expect_original_runs(
      [](const Tensor& x) {
        std::vector<float> values(4, *x.const_data_ptr<float>());
        return x + torch::from_blob(values.data(), {4});
      },
      "foreign memory");
  expect_original_runs([](const Tensor& x) { return std::async(std::launch::async, [&] { return x * 2; }).get() + 1; },
                       "another thread");
  expect_original_runs([](const Tensor& x) { return std::async(std::launch::async, [&] { return x * 2; }).get(); },
                       "no op of the call");
  expect_original_runs([](const Tensor& x) { return x + torch::empty({4}).isnan().lt(0); }, "uninitialised");
}

TEST_F(Fallbacks, StateKeptInAMemberIsDetected) {
  const std::function<Unary()> running_sum = [] {
    return [sum = Tensor()](const Tensor& x) mutable { return sum = sum.defined() ? sum + x : x + 0; };
  };
  expect_original_runs(running_sum, "discards");
  const std::function<Unary()> difference = [] {
    return [previous = Tensor()](const Tensor& x) mutable {
      const Tensor last = std::exchange(previous, x);
      return last.defined() ? x - last : x * 0;
    };
  };
  expect_original_runs(difference, "tensor");
}

TEST_F(Fallbacks, ACacheFilledOnTheFirstCallIsNoObstacle) {
  Compiled fast = compile(Unary([table = Tensor()](const Tensor& x) mutable {
                            if (!table.defined()) table = torch::arange(4);
                            return x + table;
                          }),
                          {.strict = true});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = torch::randn({4});
    EXPECT_TRUE(agree(fast(x), x + torch::arange(4)));
  }
  EXPECT_TRUE(ran_compiled(fast, 2));
}

TEST_F(Fallbacks, ViewsAndMovesThatTheSignatureDoesNotFixAreRefused) {
  expect_original_runs([](const Tensor& x) { return x.as_strided({2}, {1}, 3) + 0; }, "storage offset");
  expect_original_runs([](const Tensor& x) { return x.as_strided({5}, {1}) + 0; }, "reaches outside");
  expect_original_runs([](const Tensor& x) { return x.unsqueeze_(0) * 2; }, "aten::unsqueeze_");
  expect_original_runs([](const Tensor& x) { return torch::zeros({1}).set_(x * 2) + 1; }, "aten::set_");
  expect_original_runs(
      [](const Tensor& x) {
        const Tensor y = x + 1;
        y.set_data(x * 3);
        return y + 1;
      },
      ".data");
  expect_original_runs([](const Tensor& x) { return x._lazy_clone() + 1; }, "aten::_lazy_clone");
  expect_original_runs([](const Tensor& x) { return x.to_sparse().to_dense(); }, "sparse");
}

TEST_F(Fallbacks, GeneratorsThatTheTraceCannotFollowAreRefused) {
  expect_original_runs([](const Tensor& x) { return x + torch::rand({4}, at::detail::createCPUGenerator(1)); },
                       "generator of its own");

  Compiled fast = compile(Unary([](const Tensor& x) {
    torch::manual_seed(5);
    return x + torch::rand({4});
  }));
  torch::manual_seed(5);
  const Tensor first = fast(torch::zeros({4}));
  EXPECT_TRUE(torch::equal(fast(torch::zeros({4})), first));
  EXPECT_TRUE(fell_back_because(fast, "seeds"));
}

TEST_F(Fallbacks, AnErrorThatTheModelCatchesIsABranch) {
  const Unary model = [](const Tensor& x) {
    try {
      return torch::linalg_cholesky(x);
    } catch (const c10::Error&) {
      return x * 0;
    }
  };
  for (const int first_sign : {1, -1}) {
    Compiled fast = compile_pure(model);
    for (const int sign : {first_sign, -first_sign, first_sign}) {
      const Tensor x = torch::eye(2) * 4 * sign;
      EXPECT_TRUE(agree(fast(x), model(x)));
    }
    EXPECT_TRUE(fell_back_because(fast, "error"));
  }
}

TEST_F(Fallbacks, UnusualInputsGoToTheOriginal) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x * 2; }));
  const Tensor complex = torch::randn({3}, torch::kComplexFloat);
  fast(complex);
  EXPECT_TRUE(agree(fast(complex.conj()), complex.conj() * 2));
  EXPECT_TRUE(fast(torch::eye(2).to_sparse()).is_sparse());
  EXPECT_TRUE(fast(torch::ones({2}, torch::kMeta)).is_meta());
  EXPECT_EQ(explain(fast).fallback_reasons.size(), 3);
}

TEST_F(Fallbacks, StrictThrowsInstead) {
  Compiled fast = compile(Unary([](const Tensor& x) { return x * x.data_ptr<float>()[0]; }), {.strict = true});
  for (int call = 0; call < 2; ++call) {
    EXPECT_TRUE(mentions(message_of<NotTraceable>([&] { fast(torch::ones({2})); }), "pointer"));
  }
}

}  // namespace
}  // namespace kiln::testing
