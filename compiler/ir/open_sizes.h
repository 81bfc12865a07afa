#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "compiler/ir/layout.h"
#include "compiler/ir/trace.h"

/// What can be done with a trace that has symbols, short of running it.
namespace kiln::ir {

struct SymbolValue {
  std::size_t symbol = 0;
  std::int64_t value = 0;
};

/// The symbol that an input's size gives away, where the size is that symbol times, plus or minus constants. If no
/// value gives exactly `size`, it is a near one.
std::optional<SymbolValue> solve(const Expression& expression, std::int64_t size);

/// These put numbers in the place of expressions. Nothing where one has no value.
std::optional<Shape> specialize(std::span<const Expression> sizes, std::span<const std::int64_t> symbols);
std::optional<TraceNode> specialize(TraceNode node, std::span<const std::int64_t> symbols);

/// The first of the trace's conditions that does not hold, or null.
const Expression* failed_condition(const Trace& trace, std::span<const std::int64_t> symbols);

}  // namespace kiln::ir
