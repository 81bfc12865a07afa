#pragma once

#include <kiln/precision_error.h>

#include <functional>

#include "runtime/engine/engine.h"

namespace kiln::runtime {

/// `call` runs the engine's model, and gives its results.
PrecisionError measure_precision(const Engine& engine, const std::function<std::vector<at::Tensor>()>& call);

}  // namespace kiln::runtime
