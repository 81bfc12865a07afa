#include <thread>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

class BoundCalls : public WrapperTest {};

/// A recurrent layer whose state is a buffer.
struct FilterImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    state.copy_(torch::tanh(mix(x) + state * 0.5));
    return out(state).t();
  }

  torch::nn::Linear mix = register_module("mix", torch::nn::Linear(6, 8));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(8, 3));
  Tensor state = register_buffer("state", torch::zeros({2, 8}));
};
TORCH_MODULE(Filter);

template <typename Holder>
Compiled loaded_for(const Holder& net, const Tensor& example) {
  Compiled fast = compile_pure(net, {.threads = 1});
  fast->warm_up({example});
  return without_original(fast);
}

TEST_F(BoundCalls, FillTheCallersTensorsAndAdvanceTheState) {
  Filter net = in_eval_mode(Filter());
  const Tensor x = torch::zeros({2, 6});
  const Tensor y = torch::zeros({3, 4}).narrow(1, 1, 2);
  const Compiled model = loaded_for(net, x);
  BoundCall call(model, {x}, {y});
  EXPECT_TRUE(call.is_real_time());
  for (int block = 0; block < 5; ++block) {
    x.normal_();
    call.run();
    EXPECT_TRUE(agree(y, net(x)));
  }
  EXPECT_TRUE(agree(model->named_buffers()["state"], net->state));
  EXPECT_TRUE(ran_compiled(model, 5));
}

TEST_F(BoundCalls, FollowChangesToTheModel) {
  Mlp net = in_eval_mode(Mlp());
  const Tensor x = torch::randn({4, 6});
  const Tensor y = torch::empty({4, 3});
  Compiled model = loaded_for(net, x);
  BoundCall call(model, {x}, {y});
  const std::vector<std::function<void(const Tensor&)>> changes{
      [](const Tensor& weight) { weight.mul_(2); },
      [](const Tensor& weight) { weight.data().add_(1); },
      [](const Tensor& weight) { weight.set_data(weight.cos()); },
  };
  for (const auto& change : changes) {
    for (const Tensors& weights : {model->parameters(), net->parameters()}) std::ranges::for_each(weights, change);
    for (int repeat = 0; repeat < 2; ++repeat) {
      x.set_data(torch::randn({4, 6}));
      call.run();
      EXPECT_TRUE(agree(y, net(x)));
    }
  }
  EXPECT_TRUE(ran_compiled(model, 6));
  model->train();
  EXPECT_THROW(call.run(), InputMismatch);
}

TEST_F(BoundCalls, MayWorkInPlaceAndServeAnyModel) {
  double gain = 1;
  const Unary amplify = [&](const Tensor& x) { return x.flip(0) * gain; };
  const Unary sort = [](const Tensor& x) { return std::get<0>(x.sort()); };
  const Tensor x = torch::randn({5});
  for (const auto& [function, is_generated] : {std::pair(amplify, true), std::pair(sort, false)}) {
    for (const bool assume_pure : {true, false}) {
      BoundCall call(compile(function, {.threads = 1, .assume_pure = assume_pure}), {x}, {x});
      EXPECT_EQ(call.is_real_time(), assume_pure && is_generated);
      gain = assume_pure ? gain : 3;
      const Tensor expected = function(x.normal_());
      call.run();
      EXPECT_TRUE(agree(x, expected));
    }
  }
}

TEST_F(BoundCalls, RaiseEagersErrorAndGoOn) {
  const torch::nn::Embedding table = in_eval_mode(torch::nn::Embedding(5, 2));
  const Tensor ids = torch::zeros({3}, torch::kLong);
  const Tensor rows = torch::zeros({3, 2});
  BoundCall call(loaded_for(table, ids), {ids}, {rows});
  ids[1] = 5;
  EXPECT_THROW(call.run(), c10::Error);
  EXPECT_TRUE(agree(rows, torch::zeros({3, 2})));
  ids[1] = 4;
  call.run();
  EXPECT_TRUE(agree(rows, table->weight.index_select(0, ids)));
  EXPECT_TRUE(call.is_real_time());
}

TEST_F(BoundCalls, RefuseOutputsThatDoNotFit) {
  const Tensor x = torch::zeros({4, 6});
  const Compiled model = loaded_for(in_eval_mode(Mlp()), x);
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { BoundCall(model, {x}, {torch::empty({4, 2})}); }), "[4, 3]"));
  EXPECT_TRUE(mentions(message_of<InputMismatch>([&] { BoundCall(model, {x}, {}); }), "gives 1 tensors"));
}

class Cancelling : public WrapperTest {};

TEST_F(Cancelling, AnotherThreadStopsACallWhichLeavesNoMark) {
  struct Slow : torch::nn::Module {
    Tensor forward(Tensor x) {
      count.add_(1);
      for (int layer = 0; layer < 40; ++layer) x = torch::tanh(x.mm(x));
      return x;
    }
    Tensor count = register_buffer("count", torch::zeros({}));
  };
  const Tensor x = torch::randn({512, 512});
  const auto net = std::make_shared<Slow>();
  net->eval();
  Compiled model = loaded_for(net, x);
  model->warm_up();

  int finished = 0;
  std::atomic<bool> has_begun = false;
  std::jthread caller([&](const std::stop_token& stop) {
    const torch::NoGradGuard no_grad;
    const auto keep_calling = [&] {
      for (;; ++finished, has_begun = true, has_begun.notify_one()) model->run({x}, stop);
    };
    EXPECT_THROW(keep_calling(), Cancelled);
  });
  has_begun.wait(false);
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  caller.request_stop();
  caller.join();
  EXPECT_EQ(model->named_buffers()["count"].item<int>(), finished);
  EXPECT_TRUE(ran_compiled(model, finished));
}

}  // namespace
}  // namespace kiln::testing
