#pragma once

#include <optional>

#include "runtime/engine/candidates.h"

namespace kiln::runtime {

/// What the refusals of other calls say about one that differs from them only in its tensors and numbers. A training
/// step meets batches of ever new sizes, and each would be traced in vain.
///
/// Returns a refusal that is to stand for this call too. Otherwise, where such refusals keep going out of date, it adds
/// them to the `outdated` ones of `candidates`.
std::optional<Fallback> learn_from_like_refusals(Call& call, const Store::Version& version, Candidates& candidates);

}  // namespace kiln::runtime
