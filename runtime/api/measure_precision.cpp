#include "runtime/api/measure_precision.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <cmath>
#include <ostream>
#include <ranges>
#include <set>

#include "runtime/api/compact.h"
#include "runtime/engine/layer_names.h"
#include "runtime/plan/precision.h"

namespace kiln {
namespace {

using Results = std::vector<at::Tensor>;

/// A followed model may take this many calls to get all of its plans.
constexpr int kSettlingCalls = 4;
constexpr std::size_t kPrintedLayers = 10;

PrecisionError compare(const Results& results, const Results& exact) {
  if (!std::ranges::equal(results, exact, {}, &at::Tensor::sizes, &at::Tensor::sizes))
    throw Error("precision_error: the results have other shapes in full precision, so they cannot be compared.");
  double wrong = 0;
  double whole = 0;
  PrecisionError error;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    // An infinity or a NaN that both have, as under a mask, is no error. Any other is an endless one.
    const at::Tensor agrees = results[i].eq(exact[i]).logical_or(results[i].isnan().logical_and(exact[i].isnan()));
    const at::Tensor gaps = at::where(agrees, 0, results[i].sub(exact[i]).abs().nan_to_num(HUGE_VAL, HUGE_VAL));
    wrong += gaps.square().sum().item<double>();
    whole += exact[i].nan_to_num(0, 0, 0).square().sum().item<double>();
    error.largest = std::max(error.largest, gaps.max().item<double>());
  }
  error.relative = wrong == 0 ? 0 : std::sqrt(wrong / whole);
  return error;
}

/// What each of the calls starts from.
class Beginning {
 public:
  explicit Beginning(const runtime::Weights& weights) {
    for (const runtime::Weight& weight : weights) {
      if (weight.kind != runtime::Weight::Kind::Parameter) buffers_.emplace_back(weight.tensor, weight.tensor.clone());
    }
  }

  void put_back() {
    generator_.set_state(draws_);
    // A write would make the plans pack again.
    for (const auto& [buffer, values] : buffers_) {
      if (!buffer.equal(values)) buffer.copy_(values);
    }
  }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  at::Tensor draws_ = generator_.get_state();
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

std::string layer_of(std::string weight) {
  constexpr std::string_view kSuffix = ".weight";
  if (weight.ends_with(kSuffix)) weight.resize(weight.size() - kSuffix.size());
  return weight;
}

}  // namespace

Results runtime::copies_of(const Results& inputs) {
  Results copies;
  for (const at::Tensor& input : inputs) {
    const auto first =
        std::ranges::find_if(inputs, [&](const at::Tensor& one) { return one.is_same(input); }) - inputs.begin();
    copies.push_back(first < std::ssize(copies)             ? copies[first]
                     : input.is_non_overlapping_and_dense() ? input.clone()
                                                            : input);
  }
  return copies;
}

PrecisionError runtime::measure_precision(const Engine& engine, const std::function<Results()>& call) {
  if (engine.options().precision == Precision::Full)
    throw Error("precision_error: the model has no lower precision. Give it one when you compile or load it.");
  const c10::NoGradGuard no_grad;
  refuse_if_compact(engine.traces(), "precision_error");
  const auto weights = engine.weights();
  Beginning beginning(*weights);
  const auto run = [&] {
    Results floats;
    for (const at::Tensor& result : call()) {
      if (result.is_floating_point() && result.numel() > 0)
        floats.push_back(result.to(at::kDouble, false, /*copy=*/true));
    }
    beginning.put_back();
    return floats;
  };
  for (int i = 0; i < kSettlingCalls; ++i) run();
  const Results lowered = run();
  if (lowered.empty()) throw Error("precision_error: the call gives no floating-point tensor to compare.");
  if (compare(run(), lowered).largest != 0) {
    throw Error(
        "precision_error: the model gives other results when a call is repeated, so its state is not all in buffers "
        "that it writes in place. Measure a part of it that keeps no state.");
  }

  // It lives on, so that the other trials share its packed weights.
  const PrecisionTrial in_full;
  const Results exact = run();
  PrecisionError error = compare(lowered, exact);
  std::set<const c10::TensorImpl*> tried;
  for (const at::Tensor& spared : spared_weights(engine.options(), *weights))
    tried.insert(spared.unsafeGetTensorImpl());
  // Of tied weights, the last name is the output layer's.
  for (const Weight& weight : std::views::reverse(*weights)) {
    if (weight.tensor.dim() < 2 || !tried.insert(weight.tensor.unsafeGetTensorImpl()).second) continue;
    const PrecisionTrial alone(weight.tensor);
    if (const double relative = compare(run(), exact).relative; relative != 0)
      error.layers.push_back({layer_of(weight.name), relative});
  }
  std::ranges::stable_sort(error.layers, std::greater(), &PrecisionError::Layer::relative);
  return error;
}

std::ostream& operator<<(std::ostream& stream, const PrecisionError& error) {
  const auto digits = stream.precision(3);
  stream << "Against full precision, the relative error is " << error.relative << " and the largest difference is "
         << error.largest << ".\n";
  if (!error.layers.empty()) stream << "The layers that add most, each on its own:\n";
  for (const PrecisionError::Layer& layer : error.layers | std::views::take(kPrintedLayers))
    stream << "  " << layer.name << ": " << layer.relative << "\n";
  stream.precision(digits);
  return stream;
}

}  // namespace kiln
