#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kiln::support {

/// One of `count` parts of a checksum's work. The parts' results add up to the whole's.
struct ChecksumPart {
  std::size_t index = 0;
  std::size_t count = 1;
};

/// A hash for noticing changes, which runs at the speed of the caches. It misses a change that was not made with
/// knowledge of its keys at most once in 2^32 times. `vector_bytes`, which the CPU must have, changes only its speed.
std::uint64_t checksum(std::span<const std::byte> bytes, std::int64_t vector_bytes = 16, ChecksumPart part = {});

}  // namespace kiln::support
