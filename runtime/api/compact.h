#pragma once

#include "serialize/program/state.h"

namespace kiln::runtime {

/// Replaces the weights of products, convolutions and embeddings by their encodings in the state's precision, which the
/// traces then decode, and drops the original. Throws `Error` where the state has no precision or no trace.
void make_compact(serialize::State& state);

/// `purpose` is what the weights are wanted for, as in "an original".
void refuse_if_compact(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces, const std::string& purpose);

/// For a loaded state whose options have been overridden.
void check_new_options(const serialize::State& state, const Options& saved);

}  // namespace kiln::runtime
