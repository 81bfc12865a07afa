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

std::string layer_of(std::string weight) {
  constexpr std::string_view kSuffix = ".weight";
  if (weight.ends_with(kSuffix)) weight.resize(weight.size() - kSuffix.size());
  return weight;
}

}  // namespace

PrecisionError runtime::measure_precision(const Engine& engine, const std::function<Results()>& call) {
  if (engine.options().precision == Precision::Full)
    throw Error("precision_error: the model has no lower precision. Give it one when you compile or load it.");
  const c10::NoGradGuard no_grad;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor draws = generator.get_state();
  const auto run = [&] {
    generator.set_state(draws);
    Results floats;
    for (const at::Tensor& result : call()) {
      if (result.is_floating_point() && result.numel() > 0)
        floats.push_back(result.to(at::kDouble, false, /*copy=*/true));
    }
    return floats;
  };
  for (int i = 0; i < kSettlingCalls; ++i) run();
  const Results lowered = run();
  if (lowered.empty()) throw Error("precision_error: the call gives no floating-point tensor to compare.");

  // It lives on, so that the other trials share its packed weights.
  const PrecisionTrial in_full;
  const Results exact = run();
  PrecisionError error = compare(lowered, exact);
  const auto weights = engine.weights();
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
