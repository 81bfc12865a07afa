#include "serialize/file.h"
#include "tests/runtime/support.h"

namespace kiln {
namespace {

constexpr Options kUnusualOptions{
    .frozen_weights = true, .strict = true, .threads = 2, .max_plans = 7, .winograd = false, .compile_on_call = false};

/// Saves a model that has `saved`, loads it with `given`, and reads the options from its next save.
Options options_after_load(const Options& saved, const LoadOptions& given) {
  const torch::NoGradGuard no_grad;
  torch::nn::Linear linear(2, 3);
  linear->eval();
  Compiled fast = compile(linear, saved);
  fast->warm_up({torch::ones({1, 2})});
  std::stringstream first;
  std::stringstream second;
  save(fast, first);
  save(load(first, given), second);
  return serialize::load(second).options;
}

auto fields_of(const Options& options) {
  const auto& [frozen_weights, strict, threads, max_plans, winograd, compile_on_call, never_saved, precision, layers] =
      options;
  return std::tuple(frozen_weights, strict, threads, max_plans, winograd, compile_on_call);
}

TEST(LoadOptions, EachOverridesOneSavedOptionAndLeavesTheOthers) {
  const auto after = [](const LoadOptions& given) { return fields_of(options_after_load(kUnusualOptions, given)); };
  EXPECT_EQ(after({.map = true}), fields_of(kUnusualOptions));
  EXPECT_EQ(after({.frozen_weights = false}), std::tuple(false, true, 2, 7, false, false));
  EXPECT_EQ(after({.strict = false}), std::tuple(true, false, 2, 7, false, false));
  EXPECT_EQ(after({.map = true, .threads = 0}), std::tuple(true, true, 0, 7, false, false));
  EXPECT_EQ(after({.max_plans = 64}), std::tuple(true, true, 2, 64, false, false));
  EXPECT_EQ(after({.winograd = true}), std::tuple(true, true, 2, 7, true, false));
  EXPECT_EQ(after({.compile_on_call = true}), std::tuple(true, true, 2, 7, false, true));
}

TEST(LoadOptions, WholeOptionsReplaceTheSavedOnesButNeverTurnWinogradOn) {
  EXPECT_EQ(fields_of(options_after_load(kUnusualOptions, {.options = Options{.threads = 1}})),
            fields_of({.threads = 1, .winograd = false}));
  EXPECT_EQ(fields_of(options_after_load({}, {.options = kUnusualOptions})), fields_of(kUnusualOptions));
}

TEST(LoadOptions, ABadOverrideIsRefused) { EXPECT_THROW(options_after_load({}, {.threads = -1}), Error); }

}  // namespace
}  // namespace kiln
