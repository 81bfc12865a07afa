#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "serialize/program/state.h"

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

}  // namespace kiln::serialize
