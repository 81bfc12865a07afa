#pragma once

#include <kiln/precision_error.h>

#include <functional>

#include "runtime/engine/engine.h"

namespace kiln::runtime {

/// For a model that may write to its inputs. They keep their strides, and a tensor that is given twice is copied once.
std::vector<at::Tensor> copies_of(const std::vector<at::Tensor>& inputs);

/// `call` runs the engine's model on the same values each time, and gives its results. The model's buffers and the
/// random generator are put back after each.
PrecisionError measure_precision(const Engine& engine, const std::function<std::vector<at::Tensor>()>& call);

}  // namespace kiln::runtime
