#pragma once

#include <cstdint>

#include "compiler/ir/layout.h"

namespace kiln::serialize {

/// Returns how many elements of its storage the layout needs, or throws `FormatError`. No arithmetic on it overflows
/// afterwards.
std::int64_t verify_layout(const ir::Layout& layout);

}  // namespace kiln::serialize
