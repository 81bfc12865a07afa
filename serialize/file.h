#pragma once

#include <filesystem>
#include <iosfwd>

#include "serialize/contents.h"
#include "serialize/io/mapped_storage.h"
#include "serialize/program/state.h"

namespace kiln::serialize {

struct LoadOptions {
  /// A stream is always read into memory.
  Backing backing = Backing::Memory;
  UnlistedOps unlisted_ops = UnlistedOps::Refuse;
};

/// An original runs on its weights as they are, but without one they are mostly read once, to be packed.
inline Backing backing_for(bool map, bool has_original) {
  if (map) return Backing::File;
  return has_original ? Backing::Memory : Backing::Snapshot;
}

/// Writes a `torch.save` zip of the dict that `Contents` describes. Equal states give equal bytes. It is as safe as
/// `write_atomically`. Throws `FileError` where the system refuses, and `kiln::Error` for a state that cannot be saved.
void save(const State& state, const std::filesystem::path& path);
/// The stream need not be seekable.
void save(const State& state, std::ostream& stream);

/// Reads what `save`, Python's `torch.save(fast)` or C++'s `torch::save(fast)` wrote, and runs no code from it. Throws
/// `FormatError` for a damaged, foreign or newer file, and `FileError` for one that cannot be read.
State load(const std::filesystem::path& path, const LoadOptions& options = {});
/// Reads from the stream's position to its end. It need not be seekable.
State load(std::istream& stream, const LoadOptions& options = {});

/// The tensors of a Python `state_dict` file, of a checkpoint that holds one under "state_dict", or of a kiln file or
/// a safetensors file, under the file's own keys. Runs no code from it.
NamedTensors load_state_dict(const std::filesystem::path& path);

}  // namespace kiln::serialize
