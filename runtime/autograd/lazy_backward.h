#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::runtime {

/// Gives the `wanted` outputs, which have no history, a backward that replays the trace under autograd if it is asked.
void attach_lazy_backward(std::shared_ptr<const ir::GuardedTrace> guarded, std::span<const at::Tensor> inputs,
                          std::span<const at::Tensor> captures, const std::vector<bool>& wanted,
                          std::vector<at::Tensor>& outputs);

/// Gives the floating-point outputs a backward that throws `kiln::Error(message)`, so that none is silently detached
/// from `sources`. An output that is one of `sources` is left alone.
void attach_failing_backward(const std::string& message, std::span<const at::Tensor> sources,
                             std::vector<at::Tensor>& outputs);

}  // namespace kiln::runtime
