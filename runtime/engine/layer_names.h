#pragma once

#include <kiln/options.h>

#include "runtime/engine/bound_trace.h"

namespace kiln::runtime {

/// Those that `Options::full_precision` names, by their own names or by those of modules above them.
std::vector<at::Tensor> spared_weights(const Options& options, const Weights& weights);

/// Throws `Error` where one of those names has no weight.
void check_layer_names(const Options& options, const Weights& weights);

}  // namespace kiln::runtime
