#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "serialize/state.h"

namespace kiln::serialize {

/// What the "program" text holds: a state without its original, whose table rows have no tensors yet.
struct Program {
  State state;
  /// One for each row of the table.
  std::vector<bool> requires_grad;
};

/// Both throw `FormatError` for a program that is past the limits or that `verify` refuses.
std::string write_program(const State& state);
Program read_program(std::string_view text);

/// A trace as the program spells it, but without a signature or results, and with a table of its own.
ir::Trace read_lone_trace(std::string_view text, std::size_t capture_count);

}  // namespace kiln::serialize
