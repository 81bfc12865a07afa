#pragma once

#include <cstddef>
#include <cstdint>

/// The numbers of the zip format that its reader and its writer share.
namespace kiln::serialize::zip {

inline constexpr std::uint32_t kLocalHeader = 0x04034B50;
inline constexpr std::uint32_t kDataDescriptor = 0x08074B50;
inline constexpr std::uint32_t kDirectoryEntry = 0x02014B50;
inline constexpr std::uint32_t kEnd = 0x06054B50;
inline constexpr std::uint32_t kEnd64 = 0x06064B50;
inline constexpr std::uint32_t kEnd64Locator = 0x07064B50;

inline constexpr std::size_t kLocalHeaderBytes = 30;
inline constexpr std::size_t kEndBytes = 22;
inline constexpr std::size_t kEnd64Bytes = 56;
inline constexpr std::size_t kEnd64LocatorBytes = 20;

inline constexpr std::uint16_t kStored = 0;
inline constexpr std::uint16_t kDeflated = 8;

/// A 32-bit field that holds `kSee64` has its value in the extra field `kExtra64`.
inline constexpr std::uint32_t kSee64 = 0xFFFFFFFF;
inline constexpr std::uint16_t kExtra64 = 1;

/// PyTorch starts each entry's data at a multiple of this, so that a mapped tensor is aligned.
inline constexpr std::size_t kAlignment = 64;
/// Small enough that bytes are still in the cache when they are checksummed.
inline constexpr std::size_t kChunkBytes = std::size_t{256} << 10;

}  // namespace kiln::serialize::zip
