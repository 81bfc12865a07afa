#pragma once

#include <optional>

#include "serialize/contents.h"
#include "serialize/program/state.h"

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace kiln::serialize {

/// Adds the state to a module's `torch::save` archive, as the one attribute "_kiln". Weights that the archive also
/// holds under their own names are stored once.
void write_to_archive(const State& state, torch::serialize::OutputArchive& archive);

/// Nothing where the archive is a plain module's.
std::optional<State> read_from_archive(torch::serialize::InputArchive& archive, UnlistedOps unlisted);

}  // namespace kiln::serialize
