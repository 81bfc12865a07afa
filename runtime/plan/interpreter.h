#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "compiler/ir/trace.h"

namespace kiln::runtime {

/// For those who cannot go on where a value guard misses.
class GuardMissed : public std::exception {};

/// Takes a node's position, and the tensors so far by their values.
using AfterOp = c10::function_ref<void(std::size_t, std::span<const at::Tensor>)>;

/// Replays a trace through ATen, under the caller's modes and so with autograd. `inputs` and `captures` stand beside
/// the trace's, and give any symbols their values. Returns nothing where a value guard misses, having taken back its
/// writes and random draws.
std::optional<std::vector<at::Tensor>> interpret(const ir::Trace& trace, std::span<const at::Tensor> inputs,
                                                 std::span<const at::Tensor> captures,
                                                 c10::function_ref<void()> between_ops = {}, AfterOp after_op = {});

}  // namespace kiln::runtime
