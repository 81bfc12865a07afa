#include "runtime/engine/layer_names.h"

#include <kiln/error.h>

#include <algorithm>

namespace kiln::runtime {
namespace {

bool is_in_layer(const Weight& weight, const std::string& layer) {
  return weight.name == layer || weight.name.starts_with(layer + ".");
}

}  // namespace

std::vector<at::Tensor> spared_weights(const Options& options, const Weights& weights) {
  std::vector<at::Tensor> spared;
  for (const Weight& weight : weights) {
    if (std::ranges::any_of(options.full_precision,
                            [&](const std::string& layer) { return is_in_layer(weight, layer); }))
      spared.push_back(weight.tensor);
  }
  return spared;
}

void check_layer_names(const Options& options, const Weights& weights) {
  for (const std::string& layer : options.full_precision) {
    if (std::ranges::any_of(weights, [&](const Weight& weight) { return is_in_layer(weight, layer); })) continue;
    throw Error("full_precision names \"" + layer +
                "\", but the model has no such weight, and no such module with weights. Give a name from "
                "named_modules() or named_parameters().");
  }
}

}  // namespace kiln::runtime
