#include <random>
#include <stdexcept>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using RandomEffects = WrapperTest;

/// A seeded list of ops on 4x4 tensors, among which lie effects that depend on the count of calls.
class Program {
 public:
  explicit Program(unsigned seed) : seed_(seed) {
    torch::manual_seed(seed);
    weight_ = torch::randn({4, 4}).div(2).requires_grad_();
    buffer_ = torch::randn({4, 4});
    kept_ = torch::zeros({4, 4});
  }

  Tensor operator()(const Tensor& x) {
    ++calls_;
    std::mt19937 random(seed_);
    Tensors values{x, x * 0.5};
    for (int step = 0; step < 14; ++step) {
      const Tensor a = values[values.size() - 1 - random() % 2];
      const Tensor b = values[random() % values.size()];
      values.push_back(random() % 3 == 0 ? effect(random() % 11, a, b) : op(random() % 10, a, b));
      // Some results die young, as a model's temporaries do.
      if (random() % 2 == 0) values.erase(values.begin() + 1);
    }
    return values.back() + values[values.size() / 2];
  }

  /// What it has read and kept, in order.
  [[nodiscard]] Tensor history() const { return torch::cat({torch::tensor(log_), kept_.flatten(), buffer_.flatten()}); }

 private:
  [[nodiscard]] Tensor op(unsigned which, const Tensor& a, const Tensor& b) const {
    switch (which) {
      case 0:
        return (a + b).tanh();
      case 1:
        return torch::linear(a, weight_).sin();
      case 2:
        return a.t();
      case 3:
        return a.softmax(1);
      case 4:
        return (a * buffer_).clamp(-2, 2);
      case 5:
        return torch::cat({a.narrow(0, 0, 1), b.narrow(0, 1, 3)});
      case 6:
        return a.cos().mul_(b).relu_();
      case 7:
        return a.logcumsumexp(0) / 4;
      case 8:
        return a.reshape({16}).flip(0).view({4, 4});
      default:
        return a - b.mean(0, true);
    }
  }

  Tensor effect(unsigned which, const Tensor& a, const Tensor& b) {
    switch (which) {
      case 0:
        log_.push_back(b.sum().item<float>());
        return a;
      case 1:
        log_.push_back(calls_ % 3 == 0 ? *b.const_data_ptr<float>() : 0);
        return a;
      case 2:
        return a + std::exchange(kept_, b.cos());
      case 3:
        return a * (1.0 / calls_);
      case 4:
        return calls_ % 2 == 0 ? a.sigmoid() : a.abs();
      case 5:
        buffer_.mul_(0.5).add_(b.sin());
        return a;
      case 6:
        buffer_.data_ptr<float>()[3] = 1.0F / static_cast<float>(calls_);
        return a;
      case 7:
        return a + torch::rand({4, 4});
      case 8: {
        const Tensor own = a + 1;
        own.data_ptr<float>()[0] = 0.25;
        return own;
      }
      case 9:
        kept_ = calls_ % 4 == 0 ? b + 0 : kept_;
        return a;
      default:
        kept_ = a * 0.5;
        if (calls_ % 5 == 0) throw std::runtime_error("the model gives up");
        return a;
    }
  }

  unsigned seed_;
  int calls_ = 0;
  Tensor weight_;
  Tensor buffer_;
  Tensor kept_;
  std::vector<float> log_;
};

TEST_F(RandomEffects, ProgramsAgreeWithEagerInResultsEffectsAndTheirOrder) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Program eager(seed);
    Program followed(seed);
    Compiled fast = compile(Unary(std::ref(followed)));
    for (int call = 0; call < 12; ++call) {
      const Tensor x = torch::randn({4, 4});
      const auto result_of = [&](const Unary& model) {
        torch::manual_seed(100 * seed + call);
        try {
          return model(x);
        } catch (const std::runtime_error&) {
          return torch::zeros({1});
        }
      };
      ASSERT_TRUE(agree(result_of(fast), result_of(std::ref(eager)))) << "in call " << call;
      ASSERT_TRUE(agree(followed.history(), eager.history())) << "after call " << call;
    }
    EXPECT_GE(explain(fast).followed_calls, 6) << explain(fast);
  }
}

}  // namespace
}  // namespace kiln::testing
