#pragma once

#include <cstddef>

#include "serialize/program/state.h"

/// The structure that format 1 promises. Each function throws `FormatError` where it is broken.
namespace kiln::serialize {

/// Its values, symbols and expressions.
void verify(const ir::Trace& trace, std::size_t table_size);

/// The options, the table's names and the traces. It looks at no tensor.
void verify(const State& state);

}  // namespace kiln::serialize
