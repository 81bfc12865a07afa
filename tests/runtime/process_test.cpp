#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <cstdlib>
#include <thread>

#include "tests/runtime/support.h"

namespace kiln::testing {
namespace {

using InAProcess = WrapperTest;

constexpr int kThreads = 8;

/// Calls `model` from several threads that start together, and returns how many results differed from `eager`'s.
int count_wrong_in_parallel(Compiled model, Mlp eager, int shapes, int calls_each) {
  std::atomic<int> wrong = 0;
  std::barrier start(kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      const torch::NoGradGuard no_grad;
      start.arrive_and_wait();
      for (int call = 0; call < calls_each; ++call) {
        const Tensor x = torch::randn({1 + 5 * ((thread + call) % shapes), 6});
        if (!agree(model(x), eager(x))) ++wrong;
      }
    });
  }
  threads.clear();
  return wrong;
}

bool succeeds_in_forked_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    // A deadlock then fails the test instead of hanging it.
    alarm(120);
    std::_Exit(work() ? 0 : 1);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

/// Stands in for LibTorch's allocator, and fails one allocation on request.
class FailingAllocator final : public c10::Allocator {
 public:
  /// It stays in place from then on, since tensors keep a pointer to their allocator.
  static FailingAllocator& install() {
    static FailingAllocator allocator;
    c10::SetCPUAllocator(&allocator);
    return allocator;
  }

  void fail_after(int successes) { successes_left_ = successes; }
  /// Returns whether it did fail.
  bool stop_failing() { return successes_left_.exchange(-1) < 0; }

  c10::DataPtr allocate(std::size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, successes_left_-- != 0, "can't allocate memory");
    return real_->allocate(bytes);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return real_->raw_deleter(); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  c10::Allocator* real_ = c10::GetDefaultCPUAllocator();
  std::atomic<std::int64_t> successes_left_ = -1;
};

TEST_F(InAProcess, ThreadsThatMakeTheFirstCallTogetherBuildOnePlan) {
  const Mlp net = in_eval_mode(Mlp());
  const Compiled fast = compile(net);
  EXPECT_EQ(count_wrong_in_parallel(fast, net, 1, 3), 0);
  EXPECT_TRUE(ran_compiled(fast, std::int64_t{kThreads} * 3));
  EXPECT_EQ(explain(fast).compilations, 1);
  EXPECT_EQ(fast->signatures().size(), 1);
}

TEST_F(InAProcess, ThreadsCallWithMixedShapesWhileAnotherSaves) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net);
  const Tensor x = torch::randn({1, 6});
  fast(x);
  std::atomic<int> bad_files = 0;
  {
    const std::jthread saver([&](const std::stop_token& stop) {
      const torch::NoGradGuard no_grad;
      do {
        if (!agree(without_original(fast)(x), net(x))) ++bad_files;
      } while (!stop.stop_requested());
    });
    EXPECT_EQ(count_wrong_in_parallel(fast, net, 5, 200), 0);
  }
  EXPECT_EQ(bad_files, 0);
  EXPECT_TRUE(ran_compiled(fast, std::int64_t{kThreads} * 200 + 1));

  const Compiled bare = without_original(fast);
  EXPECT_EQ(count_wrong_in_parallel(bare, net, 5, 50), 0);
  EXPECT_TRUE(ran_compiled(bare, std::int64_t{kThreads} * 50));
}

TEST_F(InAProcess, CallsAreRightAgainOnceAReloadBesideThemHasEnded) {
  torch::nn::Linear net = in_eval_mode(torch::nn::Linear(768, 768));
  Compiled fast = compile(net);
  const Tensor x = torch::randn({4, 768});
  const std::jthread caller([&](const std::stop_token& stop) {
    const torch::NoGradGuard no_grad;
    while (!stop.stop_requested()) fast(x);
  });
  for (int reload = 0; reload < 50; ++reload) {
    net->weight.copy_(torch::randn({768, 768}) / 28);
    ASSERT_TRUE(agree(fast(x), net(x))) << "after reload " << reload;
  }
  EXPECT_GE(explain(fast).compiled_calls, 50);
}

TEST_F(InAProcess, APlanMayBeDroppedWhileAnotherThreadRunsIt) {
  const Mlp net = in_eval_mode(Mlp());
  const Compiled fast = compile(net, {.strict = true, .max_plans = 1});
  EXPECT_EQ(count_wrong_in_parallel(fast, net, 2, 4), 0);
  EXPECT_TRUE(ran_compiled(fast, std::int64_t{kThreads} * 4));
}

TEST_F(InAProcess, AForkedChildRunsAndCompilesWhileTheParentIsBusy) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net, {.strict = true});
  const Tensor warm = torch::randn({300, 6});
  const Tensor cold = torch::randn({301, 6});
  const Tensor expected = torch::cat({net(warm), net(cold)});
  fast(warm);
  const std::jthread busy([&](const std::stop_token& stop) {
    const torch::NoGradGuard no_grad;
    while (!stop.stop_requested()) fast(warm);
  });
  for (int child = 0; child < 5; ++child) {
    EXPECT_TRUE(succeeds_in_forked_child([&] { return agree(torch::cat({fast(warm), fast(cold)}), expected); }));
  }
}

TEST_F(InAProcess, AForkedChildTracesWithoutItsParentsThreads) {
  Compiled fast = compile([](const Tensor& x) { return x.matmul(x).tanh(); }, {.strict = true});
  const Tensor example = torch::ones({300, 300});
  const Tensor x = torch::randn({300, 300}) * 0.05;
  const Tensor expected = x.matmul(x).tanh();
  const int threads = at::get_num_threads();
  EXPECT_TRUE(succeeds_in_forked_child([&] {
    fast(example);
    return at::get_num_threads() == 1 && agree(fast(x), expected) && ran_compiled(fast, 2);
  }));
  EXPECT_EQ(at::get_num_threads(), threads);
}

TEST_F(InAProcess, AProcessMayForkWhileAnotherThreadCompiles) {
  Mlp net = in_eval_mode(Mlp());
  Compiled fast = compile(net, {.strict = true});
  const Tensor x = torch::randn({3, 6});
  const Tensor expected = net(x);
  fast(x);
  constexpr std::int64_t kNewShapes = 12;
  std::atomic<bool> is_done = false;
  const std::jthread compiling([&] {
    const torch::NoGradGuard no_grad;
    for (std::int64_t shape = 0; shape < kNewShapes; ++shape) fast(torch::ones({400 + shape, 6}));
    is_done = true;
  });
  while (!is_done) EXPECT_TRUE(succeeds_in_forked_child([&] { return agree(fast(x), expected); }));
  EXPECT_TRUE(ran_compiled(fast, kNewShapes + 1));
}

TEST_F(InAProcess, AWriteByAnotherProcessToSharedWeightsIsFollowed) {
  Mlp net = in_eval_mode(Mlp());
  const std::size_t bytes = net->hidden->weight.nbytes();
  void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  net->hidden->weight.set_data(
      torch::from_blob(shared, {17, 6}, [bytes](void* data) { munmap(data, bytes); }).normal_());
  Compiled fast = compile(net);
  const Tensor x = torch::randn({4, 6});
  const Tensor before = fast(x);
  ASSERT_TRUE(succeeds_in_forked_child([&] { return net->hidden->weight.neg_().defined(); }));
  EXPECT_FALSE(agree(fast(x), before));
  EXPECT_TRUE(agree(fast(x), net(x)));
  EXPECT_TRUE(ran_compiled(fast, 3));
}

TEST_F(InAProcess, AnyAllocationMayFailAndTheWrapperStillWorks) {
  Mlp net = in_eval_mode(Mlp());
  const Tensor x = torch::randn({4, 6});
  const Tensor expected = net(x);
  FailingAllocator& allocator = FailingAllocator::install();
  int errors = 0;
  bool failed = true;
  for (int successes = 0; failed; ++successes) {
    Compiled fast = compile(net);
    allocator.fail_after(successes);
    Tensors outputs;
    try {
      outputs = {fast(x), fast(x)};
    } catch (const c10::OutOfMemoryError&) {
      ++errors;
    }
    failed = allocator.stop_failing();
    for (const Tensor& output : outputs) EXPECT_TRUE(agree(output, expected));

    const std::int64_t compiled_before = explain(fast).compiled_calls;
    EXPECT_TRUE(agree(fast(x), expected));
    EXPECT_EQ(explain(fast).compiled_calls, compiled_before + 1);
  }
  EXPECT_GT(errors, 0);
}

}  // namespace
}  // namespace kiln::testing
