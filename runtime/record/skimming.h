#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <span>

namespace kiln::record {

/// Runs `model` for its ops and their layouts, and not for its values. Of the ops that differ only in their tensors'
/// elements, as those of a model's layers do, just the first is computed. The others get unfilled results like its own.
///
/// Only floats that depend on `inputs` are skipped, so a table that the model caches is right. A trace of such a run is
/// a true one: where unfilled memory steered the model, the trace has a value guard that real calls miss.
void skim(std::span<const at::Tensor> inputs, c10::function_ref<void()> model);

}  // namespace kiln::record
