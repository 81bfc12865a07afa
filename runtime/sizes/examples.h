#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::runtime {

/// Calls `warm_up` on made-up inputs that reach the plans which `guarded` needs: with each choice of its symbols at 1
/// that it holds for, and filled with zeros as well as ones where it has value guards. Inputs that the model rejects
/// are passed over.
void warm_up_on_examples(const ir::GuardedTrace& guarded, c10::function_ref<void(std::vector<at::Tensor>)> warm_up);

}  // namespace kiln::runtime
