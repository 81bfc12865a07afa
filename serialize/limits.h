#pragma once

#include <cstddef>
#include <cstdint>

/// What a file may hold. A load refuses more before it allocates for it, and a save refuses to write more.
/// docs/file-format.md lists the same numbers.
namespace kiln::serialize::limits {

inline constexpr std::size_t kTensors = 200'000;
inline constexpr std::size_t kNameBytes = 1024;
inline constexpr std::size_t kRank = 64;
/// For element counts, strides and offsets. It leaves room to multiply by an element's size.
inline constexpr std::int64_t kElements = std::int64_t{1} << 48;
/// For a tensor with more elements than its storage, as `expand` makes: the file's size says nothing of its cost.
inline constexpr std::int64_t kExpandedElements = std::int64_t{1} << 32;

inline constexpr std::size_t kZipEntries = 1'000'000;
/// A zip that someone compressed may grow to `kInflationSlack` bytes plus `kInflationRatio` times its own size.
inline constexpr std::uint64_t kInflationSlack = std::uint64_t{256} << 20;
inline constexpr std::uint64_t kInflationRatio = 32;

inline constexpr std::size_t kPickleBytes = std::size_t{2} << 30;
inline constexpr std::size_t kPickleOpcodes = 8'000'000;

inline constexpr std::size_t kProgramBytes = std::size_t{256} << 20;
inline constexpr std::size_t kProgramValues = 10'000'000;
inline constexpr std::size_t kProgramDepth = 128;
/// Over all the traces of a file.
inline constexpr std::size_t kNodes = 1'000'000;
inline constexpr std::size_t kValues = 4'000'000;

}  // namespace kiln::serialize::limits
