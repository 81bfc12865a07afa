#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/entry.h"

namespace kiln::runtime {

/// How often autograd has seen the tensor written; 0 for one made in inference mode, which keeps no count.
std::int64_t version_of(const at::Tensor& tensor);

/// Gives outputs that have no history a backward which replays the entry's trace under autograd, when and if it is
/// asked.
void attach_lazy_backward(const Entry& entry, std::span<const at::Tensor> inputs, std::vector<at::Tensor>& outputs);

/// Gives the floating-point outputs a backward that throws `kiln::Error(message)`, so that none is silently detached
/// from `sources`. An output that is one of `sources` is left alone.
void attach_failing_backward(const std::string& message, std::span<const at::Tensor> sources,
                             std::vector<at::Tensor>& outputs);

}  // namespace kiln::runtime
