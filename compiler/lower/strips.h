#pragma once

#include <optional>

#include "compiler/lower/draft.h"

namespace kiln::lower {

/// For a kernel in a strip, and an index into the buffer of `node`: the index from the start of the running task's
/// share of that buffer. Nothing where it may leave that share.
std::optional<Affine> within_task(const Draft& draft, const ir::Node& node, Affine index);

/// Whether each task of the kernel reads no more than its own share of input number `input`, counted from 0.
bool reads_within_task(const Draft& draft, const ir::Graph& graph, std::size_t input);

/// Whether the task decides which operand of a stack is stored. Such a choice cannot be written out.
bool picks_by_task(const Draft& draft);

}  // namespace kiln::lower
