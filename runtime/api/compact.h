#pragma once

#include "serialize/program/state.h"

namespace kiln::runtime {

/// Replaces the weights of products, convolutions and embeddings by their encodings in the state's precision, which the
/// traces then decode, and drops the original. Throws `Error` where the state has no precision or no trace.
void make_compact(serialize::State& state);

/// For a state whose weights are to go into an original.
void refuse_if_compact(const serialize::State& state);

}  // namespace kiln::runtime
