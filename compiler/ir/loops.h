#pragma once

#include <optional>

#include "compiler/ir/value.h"

namespace kiln::ir {

/// Begins a loop of at least one turn, and returns its state. `scan` must end it before another begins.
Value carry(Value initial, Size turns);

/// This turn's row of `rows`, which is [turns, ...], in the loop of `state`.
Value at_turn(Value state, Value rows, bool backwards = false);

/// Ends the loop in which `next` follows from `state`. See `Scan` for the result and for `needed`.
Value scan(Value state, Value next, std::optional<Value> needed = std::nullopt);

}  // namespace kiln::ir
