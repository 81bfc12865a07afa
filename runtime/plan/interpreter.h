#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>
#include <vector>

#include "compiler/ir/trace.h"

namespace kiln::runtime {

/// Replays a trace through ATen, under the caller's modes and so with autograd. `inputs` and `captures` stand beside
/// the trace's, and give any symbols their values. Returns nothing where a value guard misses, having taken back its
/// writes and random draws.
std::optional<std::vector<at::Tensor>> interpret(const ir::Trace& trace, std::span<const at::Tensor> inputs,
                                                 std::span<const at::Tensor> captures,
                                                 c10::function_ref<void()> between_ops = {});

}  // namespace kiln::runtime
