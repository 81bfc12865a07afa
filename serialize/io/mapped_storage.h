#pragma once

#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <memory>

namespace kiln::serialize {

/// Where a loaded file's tensors lie.
enum class Backing : std::uint8_t {
  Memory,
  /// `Source::map_snapshot`, where the file is large. The system can drop such pages once the weights are packed.
  Snapshot,
  /// The file itself, mapped copy-on-write. The weights' checksums are not verified.
  File,
};

/// Memory at `offset` in a mapping, which it keeps alive.
c10::DataPtr share_mapping(std::shared_ptr<char> mapping, std::uint64_t offset, Backing backing);

/// If so, only this process can change it, as with ordinary memory.
bool lies_in_snapshot(const c10::StorageImpl& storage);

}  // namespace kiln::serialize
