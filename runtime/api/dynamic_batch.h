#pragma once

#include <c10/util/FunctionRef.h>
#include <kiln/compiled.h>

#include <memory>
#include <span>

#include "runtime/engine/engine.h"

namespace kiln::runtime {

/// Does `CompiledImpl::declare_dynamic_batch`. It records the original at two batch sizes, takes each integer that
/// differs for a linear function of the batch size, and holds the result against recordings at other sizes.
void declare_batch(Engine& engine, std::span<const at::Tensor> example, const DynamicBatch& batch,
                   c10::function_ref<std::unique_ptr<Call>(std::span<const at::Tensor>)> call_on);

}  // namespace kiln::runtime
