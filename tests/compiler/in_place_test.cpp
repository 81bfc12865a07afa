#include <stdexcept>

#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "runtime/plan/plan.h"
#include "runtime/record/recorder.h"
#include "tests/compiler/agreement.h"

// Plans that write the caller's tensors where they lie.
namespace kiln::testing {
namespace {

using Status = runtime::PlanResult::Status;

constexpr std::int64_t kCapacity = 200;

/// A cache of [heads, capacity, depth], some positions in it, and a row for each.
Tensors cache_inputs(const std::vector<std::int64_t>& positions) {
  return {random_tensor({3, kCapacity, 19}), torch::tensor(positions), random_tensor({3, std::ssize(positions), 19})};
}

Tensors cloned(Tensors tensors) {
  for (at::Tensor& x : tensors) x = x.clone();
  return tensors;
}

/// A function of `cache_inputs`, and its plan.
class CacheUser {
 public:
  CacheUser(Function function, const Tensors& inputs)
      : function_(std::move(function)),
        recorded_(record(inputs)),
        plan_(recorded_.recording, {.memory = runtime::make_plan_memory()}) {}

  /// Whether no buffer but the caller's own could hold the cache.
  [[nodiscard]] bool has_no_second_cache() const {
    const compiler::Compilation compiled = compiler::compile(recorded_.recording, {.tuning = {codegen::host_target()}});
    return std::ranges::all_of(compiled.main.program.buffers, [](const lower::Buffer& buffer) {
      using enum lower::Buffer::Kind;
      return buffer.kind == Source || buffer.kind == Written || buffer.bytes < 3 * kCapacity * 19 * sizeof(float);
    });
  }

  void expect_as_eager(const Tensors& inputs) const {
    const Tensors eagers = cloned(inputs);
    const runtime::PlanResult result = run(inputs);
    ASSERT_EQ(result.status, Status::Done);
    expect_agreement(result.outputs, function_(eagers), 256);
    expect_agreement(inputs, eagers, 8);
  }

  runtime::PlanResult run(const Tensors& inputs, c10::function_ref<void()> between_steps = nullptr) const {
    return plan_.run(inputs, recorded_.captures, 0, {}, between_steps);
  }

 private:
  [[nodiscard]] record::Findings record(const Tensors& inputs) const {
    record::Recorder recorder(inputs, {});
    Tensors outputs;
    recorder.run([&] { outputs = function_(inputs); });
    return recorder.finish(outputs);
  }

  Function function_;
  record::Findings recorded_;
  runtime::Plan plan_;
};

KILN_TEST_ON_EACH_CPU(InPlace);

TEST_P(InPlace, WritingSomeRowsAndReadingThemAllNeedsNoCopyOfTheCache) {
  using at::indexing::Slice;
  const std::vector<Function> functions{
      [](const Tensors& x) {
        const at::Tensor cache = x[0].index_copy_(1, x[1], x[2] * 2).unsqueeze(0);
        return Tensors{at::scaled_dot_product_attention(x[2].unsqueeze(0), cache, cache).contiguous()};
      },
      [](const Tensors& x) {
        for (const std::int64_t head : {0, 2}) x[0][head].index_put_({x[1]}, x[2][head], /*accumulate=*/true);
        return Tensors{x[2].matmul(x[0].mT()).softmax(-1).matmul(x[0])};
      },
      [](const Tensors& x) {
        x[0].slice(1, 7, 9).copy_(x[2]);
        x[0].select(1, 8).add_(1);
        x[0][1][5].copy_(x[0][2][7]);
        return Tensors{x[0].slice(1, 0, 9).sum(1)};
      },
      [](const Tensors& x) {
        const Tensors before{x[0].select(1, 3).clone(), x[0].index_select(1, x[1]), x[0].amax(1)};
        at::Tensor(x[0]).index_put_({Slice(), x[1]}, x[2]);
        return Tensors{before[0] + before[2] + x[0].sum(1), before[1] * x[2]};
      },
  };
  for (std::size_t i = 0; i < functions.size(); ++i) {
    SCOPED_TRACE(i);
    const CacheUser user(functions[i], cache_inputs({0, 1}));
    EXPECT_TRUE(user.has_no_second_cache());
    user.expect_as_eager(cache_inputs({kCapacity - 1, 3}));
  }
}

TEST_P(InPlace, AllOfTheOldContentsCanStillBeReadAfterAWrite) {
  const CacheUser user(
      [](const Tensors& x) {
        const at::Tensor before = x[0].clone();
        return Tensors{x[0].index_add_(1, x[1], x[2]) - before, x[0].select(1, 0).logcumsumexp(0)};
      },
      cache_inputs({0, 1}));
  user.expect_as_eager(cache_inputs({5, 0}));
}

TEST_P(InPlace, APlanThatStopsHasTakenItsWritesBack) {
  const CacheUser user(
      [](const Tensors& x) {
        x[0].index_add_(1, x[1], x[2]);
        x[0].slice(1, 4, 7).mul_(3);
        const at::Tensor row = x[0].select(1, 5).logcumsumexp(0);
        x[0].index_copy_(1, x[1] + 1, x[2]);
        return Tensors{(x[1][0] < 100).item<bool>() ? row : -row};
      },
      cache_inputs({0, 1, 2}));
  EXPECT_TRUE(user.has_no_second_cache());
  const auto expect_stop = [&](Status status, const std::vector<std::int64_t>& positions) {
    const Tensors inputs = cache_inputs(positions);
    const Tensors before = cloned(inputs);
    EXPECT_EQ(user.run(inputs).status, status);
    expect_agreement(inputs, before, 0);
  };
  expect_stop(Status::Missed, {150, 5, 5});
  expect_stop(Status::Faulted, {5, 5, kCapacity - 1});
  expect_stop(Status::Faulted, {5, 5, kCapacity});

  const Tensors inputs = cache_inputs({5, 4, 5});
  const Tensors before = cloned(inputs);
  int steps = 0;
  EXPECT_EQ(user.run(cloned(inputs), [&] { ++steps; }).status, Status::Done);
  ASSERT_GT(steps, 4);
  for (int last = 0; last < steps; ++last) {
    int left = last;
    const auto interrupt = [&] {
      if (left-- == 0) throw std::runtime_error("interrupted");
    };
    EXPECT_THROW(user.run(inputs, interrupt), std::runtime_error);
    expect_agreement(inputs, before, 0);
  }
}

TEST_P(InPlace, ATensorThatSharesTheCachesMemoryUntilAWriteKeepsItsValues) {
  const CacheUser user([](const Tensors& x) { return Tensors{x[0].index_copy_(1, x[1], x[2]).sum(1)}; },
                       cache_inputs({0}));
  const Tensors inputs = cache_inputs({9});
  const at::Tensor before = inputs[0].clone();
  const at::Tensor lazy = at::_lazy_clone(inputs[0]);
  user.expect_as_eager(inputs);
  EXPECT_TRUE(agree(lazy, before, 0));
}

}  // namespace
}  // namespace kiln::testing
