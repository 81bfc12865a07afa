#pragma once

#include <gtest/gtest.h>
#include <kiln/kiln.h>
#include <torch/torch.h>

#include <functional>
#include <sstream>
#include <string>
#include <vector>

namespace kiln::testing {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
/// Tests pass their lambdas as these few types, so that the wrapper's templates are instantiated once.
using Unary = std::function<Tensor(Tensor)>;
using Binary = std::function<Tensor(Tensor, Tensor)>;

/// Runs each test seeded, under `no_grad`, and with warnings collected instead of printed.
class WrapperTest : public ::testing::Test, private c10::WarningHandler {
 protected:
  WrapperTest() { torch::manual_seed(0); }

  std::vector<std::string> warnings;

 private:
  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  torch::NoGradGuard no_grad_;
  c10::WarningUtils::WarningHandlerGuard collecting_{this};
};

struct MlpImpl : torch::nn::Cloneable<MlpImpl> {
  MlpImpl() { MlpImpl::reset(); }
  void reset() override {
    hidden = register_module("hidden", torch::nn::Linear(6, 17));
    head = register_module("head", torch::nn::Linear(17, 3));
  }
  Tensor forward(const Tensor& x) { return head(torch::tanh(hidden(x))); }

  torch::nn::Linear hidden{nullptr};
  torch::nn::Linear head{nullptr};
};
TORCH_MODULE(Mlp);

/// It has state that training changes, draws random numbers, and cannot be cloned.
struct NormalisedImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return head(dropout(torch::relu(norm(hidden(x))))); }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(6, 8));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(8));
  torch::nn::Dropout dropout = register_module("dropout", torch::nn::Dropout(0.25));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(8, 3));
};
TORCH_MODULE(Normalised);

struct CounterImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return x * count.add_(1); }

  Tensor count = register_buffer("count", torch::zeros({}));
};
TORCH_MODULE(Counter);

template <typename Holder>
Holder in_eval_mode(Holder model) {
  model->eval();
  return model;
}

/// A second model with the same weights.
template <typename Holder>
Holder twin_of(const Holder& model) {
  std::stringstream bytes;
  torch::save(model, bytes);
  Holder twin;
  torch::load(twin, bytes);
  twin->train(model->is_training());
  return twin;
}

/// For a test of plans that serve whole calls. By default, a C++ original is followed instead.
template <typename Target>
Compiled compile_pure(Target target, Options options = {}) {
  options.assume_pure = true;
  return compile(std::move(target), options);
}

inline Compiled without_original(const Compiled& model) {
  std::stringstream bytes;
  kiln::save(model, bytes);
  return kiln::load(bytes);
}

inline ::testing::AssertionResult agree(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() == expected.dtype() && actual.sizes() == expected.sizes() &&
      torch::allclose(actual, expected, 1e-4, 1e-5, /*equal_nan=*/true)) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "got\n" << actual << "\nexpected\n" << expected;
}

inline ::testing::AssertionResult ran_compiled(const Compiled& model, std::int64_t calls) {
  const Report report = explain(model);
  if (report.compiled_calls == calls && report.fallback_calls == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "expected " << calls << " compiled calls and no other of " << report;
}

inline ::testing::AssertionResult mentions(const std::string& text, const std::string& phrase) {
  if (text.find(phrase) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "\"" << phrase << "\" is not in: " << text;
}

inline ::testing::AssertionResult fell_back_because(const Compiled& model, const std::string& phrase) {
  const Report report = explain(model);
  if (report.fallback_calls > 0 && report.fallback_reasons.size() == 1)
    return mentions(report.fallback_reasons[0], phrase);
  return ::testing::AssertionFailure() << "expected one reason to fall back in " << report;
}

/// The message of the `Exception` that `action` throws.
template <typename Exception>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace kiln::testing
