#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <span>

#include "runtime/engine/entry.h"

namespace kiln::runtime {

/// `replay` is what came of recording `source` on `inputs`. Where that trace has symbols, this is the same
/// entry for all of their values. Nothing where the replay holds for these inputs alone.
std::optional<Entry> widen(const Entry& replay, const BoundTrace& source, std::span<const at::Tensor> inputs);

}  // namespace kiln::runtime
