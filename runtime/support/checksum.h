#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kiln::support {

/// xxHash's XXH3, for noticing that memory has changed.
std::uint64_t checksum(std::span<const std::byte> bytes);

/// The same, for a CPU that has AVX2.
std::uint64_t checksum_with_avx2(const void* data, std::size_t size);

}  // namespace kiln::support
