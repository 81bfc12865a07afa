#pragma once

#include <cstdint>

#include "serialize/state.h"

/// The structure that format 1 promises. Each function throws `FormatError` where it is broken.
namespace kiln::serialize {

/// Returns how many elements of its storage the layout needs. No arithmetic on it overflows afterwards.
std::int64_t verify_layout(const ir::Layout& layout);

/// Its values, symbols and expressions.
void verify(const ir::Trace& trace, std::size_t table_size);

/// The options, the table's names and the traces. It looks at no tensor.
void verify(const State& state);

}  // namespace kiln::serialize
