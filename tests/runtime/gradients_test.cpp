#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

class Gradients : public WrapperTest {
  torch::AutoGradMode enabled_{true};
};

/// The losses of a few steps of training.
Tensor train(const Unary& model, const Tensors& parameters) {
  torch::manual_seed(1);
  torch::optim::SGD optimizer(parameters, torch::optim::SGDOptions(0.1).momentum(0.9));
  Tensors losses;
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    const Tensor loss = model(torch::randn({16, 6})).square().mean();
    loss.backward();
    optimizer.step();
    losses.push_back(loss.detach());
  }
  return torch::stack(losses);
}

void expect_same_state(const torch::nn::Module& actual, const torch::nn::Module& expected) {
  for (const auto& weight : expected.named_parameters())
    EXPECT_TRUE(agree(actual.named_parameters()[weight.key()], *weight));
  for (const auto& buffer : expected.named_buffers()) EXPECT_TRUE(agree(actual.named_buffers()[buffer.key()], *buffer));
}

struct Reversed : torch::autograd::Function<Reversed> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) { return x * 1; }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& gradients) {
    return {-gradients[0]};
  }
};

/// A model in eval mode with one weight.
struct Weighted : torch::nn::Module {
  explicit Weighted(Binary function) : body(std::move(function)) { eval(); }
  [[nodiscard]] Tensor forward(const Tensor& x) const { return body(x, weight); }

  Binary body;
  Tensor weight = register_parameter("weight", torch::randn({3}));
};

/// Compares the gradients of input and weight with eager's, on the tracing call and a later one.
Compiled expect_eagers_gradients(const Binary& body) {
  const auto net = std::make_shared<Weighted>(body);
  Compiled fast = compile_pure(net);
  for (int call = 0; call < 2; ++call) {
    const Tensor x = torch::randn({3}, torch::requires_grad());
    const Tensors actual = torch::autograd::grad({fast(x).square().sum()}, {x, net->weight});
    const Tensors expected = torch::autograd::grad({net->forward(x).square().sum()}, {x, net->weight});
    EXPECT_TRUE(agree(actual[0], expected[0]));
    EXPECT_TRUE(agree(actual[1], expected[1]));
  }
  return fast;
}

TEST_F(Gradients, TrainingGivesEagersLossesAndStateAndThenEvaluatesCompiled) {
  const Normalised net;
  Normalised eager = twin_of(net);
  Compiled fast = compile_pure(net);
  const Tensor x = torch::randn({4, 6});
  for (int epoch = 1; epoch <= 2; ++epoch) {
    fast->train();
    eager->train();
    EXPECT_TRUE(agree(train(fast, fast->parameters()), train(eager, eager->parameters())));
    expect_same_state(*fast, *eager);

    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(agree(in_eval_mode(fast)(x), in_eval_mode(eager)(x)));
  }
  EXPECT_EQ(explain(fast).traces, 2);
  EXPECT_TRUE(ran_compiled(fast, 9));
  EXPECT_EQ(explain(fast).compiled_backward_passes, 7);
  EXPECT_TRUE(warnings.empty());
}

TEST_F(Gradients, TrainingIsFollowedByDefault) {
  const Normalised net;
  Normalised eager = twin_of(net);
  Compiled fast = compile(net);
  for (int epoch = 0; epoch < 3; ++epoch)
    EXPECT_TRUE(agree(train(fast, fast->parameters()), train(eager, eager->parameters())));
  expect_same_state(*fast, *eager);
  EXPECT_GE(explain(fast).compiled_backward_passes, 8);
}

TEST_F(Gradients, TrainingOnManyShapesTracesAFewAndCostsEvaluationNothing) {
  Mlp net;
  Compiled fast = compile_pure(net, {.strict = true});
  for (int rows = 1; rows <= 50; ++rows) {
    const Tensor x = torch::randn({rows, 6});
    EXPECT_TRUE(agree(torch::autograd::grad({fast(x).sum()}, {net->hidden->weight})[0],
                      torch::autograd::grad({net(x).sum()}, {net->hidden->weight})[0]));
  }
  const Report trained = explain(fast);
  EXPECT_LE(trained.traces, 8);
  EXPECT_LE(trained.compilations, 8);
  EXPECT_GE(trained.compiled_backward_passes, 40);
  const torch::NoGradGuard no_grad;
  in_eval_mode(fast)(torch::randn({3, 6}));
  EXPECT_EQ(explain(fast).compiled_calls, trained.compiled_calls + 1);
  EXPECT_TRUE(warnings.empty());
}

TEST_F(Gradients, AWholeStepLeavesWhatEagersDoes) {
  using namespace torch::optim;  // NOLINT(google-build-using-namespace)
  const std::vector<std::function<std::shared_ptr<Optimizer>(Tensors)>> optimizers{
      [](Tensors weights) { return std::make_shared<SGD>(std::move(weights), SGDOptions(0.1).momentum(0.9)); },
      [](Tensors weights) { return std::make_shared<Adam>(std::move(weights), 0.01); },
      [](Tensors weights) { return std::make_shared<AdamW>(std::move(weights), 0.01); },
  };
  for (const auto& make_optimizer : optimizers) {
    const auto step_of = [&](Mlp net) -> Unary {
      return [net, optimizer = make_optimizer(net->parameters())](const Tensor& x) mutable {
        optimizer->zero_grad();
        const Tensor loss = net(x).square().mean();
        loss.backward();
        torch::nn::utils::clip_grad_norm_(net->parameters(), 0.5);
        optimizer->step();
        optimizer->param_groups()[0].options().set_lr(optimizer->param_groups()[0].options().get_lr() * 0.9);
        return loss.detach();
      };
    };
    for (const bool assume_pure : {false, true}) {
      const Mlp net;
      const Mlp twin = twin_of(net);
      Compiled fast = compile(step_of(net), {.assume_pure = assume_pure});
      const Unary eager = step_of(twin);
      for (int step = 0; step < 10; ++step) {
        const Tensor x = torch::randn({16, 6});
        EXPECT_TRUE(agree(fast(x), eager(x)));
      }
      expect_same_state(*net, *twin);
      EXPECT_TRUE(agree(net->head->weight.grad(), twin->head->weight.grad()));
      EXPECT_GE(explain(fast).compiled_backward_passes, 6) << explain(fast);
    }
  }
}

TEST_F(Gradients, AForwardModeGradientIsNotDropped) {
  Compiled fast = compile_pure(Unary([](const Tensor& x) { return x * 3; }));
  fast(torch::randn({2}));
  const auto level = torch::autograd::forward_ad::enter_dual_level();
  const Tensor y = fast(at::_make_dual(torch::randn({2}), torch::ones({2}), 0));
  EXPECT_TRUE(agree(y._fw_grad(level), torch::full({2}, 3.F)));
  torch::autograd::forward_ad::exit_dual_level(level);
}

TEST_F(Gradients, AFileTrainsWithoutItsOriginal) {
  Normalised net;
  Compiled fast = compile_pure(net);
  fast(torch::randn({16, 6}));
  Compiled bare = without_original(fast);
  EXPECT_TRUE(bare->is_training());
  EXPECT_TRUE(agree(train(bare, bare->parameters()), train(net, net->parameters())));
  expect_same_state(*bare, *net);
}

TEST_F(Gradients, ForgettingNoGradStillRunsCompiledAndBackwardStillWorks) {
  Mlp net = in_eval_mode(Mlp());
  Mlp eager = twin_of(net);
  Compiled fast = compile_pure(net);
  fast(torch::randn({16, 6}));
  Compiled bare = without_original(fast);
  const Tensor losses = train(eager, eager->parameters());
  for (Compiled model : {fast, bare}) {
    EXPECT_TRUE(agree(train(model, model->parameters()), losses));
    expect_same_state(*model, *eager);
  }
  EXPECT_TRUE(ran_compiled(fast, 5));
  EXPECT_TRUE(ran_compiled(bare, 4));
}

TEST_F(Gradients, NoGradAndDetachInsideTheModelHold) {
  EXPECT_TRUE(ran_compiled(expect_eagers_gradients([](const Tensor& x, const Tensor& w) {
                             const Tensor scale = [&] {
                               const torch::NoGradGuard no_grad;
                               return (x * w).exp();
                             }();
                             return x * w * scale + x.detach() * w.data();
                           }),
                           2));
}

TEST_F(Gradients, SecondDerivativesAgree) {
  const auto net = std::make_shared<Weighted>([](const Tensor& x, const Tensor& w) { return (x * w).sin(); });
  Compiled fast = compile_pure(net);
  const Tensor x = torch::randn({3}, torch::requires_grad());
  const auto curvature = [&](const Tensor& y) {
    const Tensor slope = torch::autograd::grad({y.square().sum()}, {x}, {}, true, /*create_graph=*/true)[0];
    return torch::stack(torch::autograd::grad({slope.square().sum()}, {x, net->weight}));
  };
  EXPECT_TRUE(agree(curvature(fast(x)), curvature(net->forward(x))));
  EXPECT_TRUE(ran_compiled(fast, 1));
}

TEST_F(Gradients, AnInputComputedFromAWeightCountsOnceAndItsHookFiresOnce) {
  const auto net = std::make_shared<Weighted>([](const Tensor& x, const Tensor& w) { return x * w; });
  Compiled fast = compile_pure(net);
  const Tensor x = net->weight * 3;
  int hook_calls = 0;
  x.register_hook([&](const Tensor& /*gradient*/) { ++hook_calls; });
  fast(x).sum().backward();
  EXPECT_TRUE(agree(net->weight.grad(), net->weight.detach() * 6));
  EXPECT_EQ(hook_calls, 1);
  EXPECT_TRUE(ran_compiled(fast, 1));
}

TEST_F(Gradients, WhatAReplayWouldLackRunsTheOriginal) {
  const std::vector<Binary> bodies{
      [](const Tensor& x, const Tensor& w) { return Reversed::apply(x) * w; },
      [](const Tensor& x, const Tensor& w) {
        const Tensor y = x * w;
        y.register_hook([](const Tensor& gradient) { return gradient * 5; });
        return y + 1;
      },
      [](const Tensor& x, const Tensor& w) {
        return torch::autograd::grad({(x * w).sin().sum()}, {x}, {}, true, /*create_graph=*/true)[0];
      },
  };
  for (const Binary& body : bodies) {
    const Report report = explain(expect_eagers_gradients(body));
    EXPECT_EQ(report.compiled_calls, report.followed_calls) << report;
  }
}

TEST_F(Gradients, FreezingAWeightLaterCounts) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile_pure(net);
  const Tensor x = torch::randn({2, 6});
  for (const bool wanted : {false, true, false}) {
    for (const Tensor& weight : net->parameters()) weight.set_requires_grad(wanted);
    EXPECT_EQ(fast(x).requires_grad(), wanted);
  }
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(Gradients, AWeightChangedBeforeBackwardIsAnError) {
  Mlp net = in_eval_mode(Mlp());
  const Tensor y = compile_pure(net)(torch::randn({2, 6}));
  net->head->weight.detach().mul_(2);
  EXPECT_TRUE(mentions(message_of<c10::Error>([&] { y.sum().backward(); }), "modified by an inplace operation"));
}

TEST_F(Gradients, StateKeptInAMemberIsDetectedWithGradientsEnabledToo) {
  const auto net = std::make_shared<Weighted>(
      [sum = Tensor()](const Tensor& x, const Tensor& w) mutable { return sum = sum.defined() ? sum + x * w : x * w; });
  Compiled fast = compile_pure(net);
  for (int call = 1; call <= 4; ++call) {
    const Tensor y = fast(torch::ones({3}));
    EXPECT_TRUE(agree(y, net->weight * call));
    EXPECT_TRUE(agree(torch::autograd::grad({y.sum()}, {net->weight}, {}, true)[0], torch::ones({3}) * call));
  }
}

TEST_F(Gradients, AnInferenceFileRunsCompiledAndSaysWhyItCannotGoBackward) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile_pure(net);
  fast->warm_up({torch::randn({2, 6})});
  Compiled bare = without_original(fast);
  const Tensor x = torch::randn({2, 6});
  const Tensor y = bare(x);
  EXPECT_TRUE(agree(y, net(x)));
  EXPECT_TRUE(ran_compiled(bare, 1));
  EXPECT_TRUE(mentions(message_of<std::exception>([&] { y.sum().backward(); }), "cannot give gradients"));
}

}  // namespace
}  // namespace kiln::testing
