#pragma once

#include "serialize/program/state.h"

namespace kiln::runtime {

/// Gives `state` its own copy of each tensor that one of its traces may write to. Those that shared memory still do.
void separate_written_tensors(serialize::State& state);

}  // namespace kiln::runtime
