#pragma once

#include <cstddef>
#include <cstdint>

/// What a file may hold. A load refuses more before it allocates for it, and a save refuses to write more.
/// docs/file-format.md lists the same numbers.
namespace kiln::serialize::limits {

/// Distinct ones in a file, and entries in one of its dicts.
inline constexpr std::size_t kTensors = 100'000;
inline constexpr std::size_t kNameBytes = 1024;
/// A loader makes a module for each dotted prefix of a name: so deep, and so many in all.
inline constexpr std::size_t kModuleDepth = 64;
inline constexpr std::size_t kModules = 100'000;
inline constexpr std::size_t kMethods = 256;
inline constexpr std::size_t kRank = 64;
/// Over all the tensors of a file. A pickle can give many tensors one long name or shape, at a few bytes each.
inline constexpr std::size_t kAllDimensions = 1'000'000;
inline constexpr std::size_t kAllNameBytes = std::size_t{16} << 20;
/// For element counts, strides and offsets. It leaves room to multiply by an element's size.
inline constexpr std::int64_t kElements = std::int64_t{1} << 48;
/// For a tensor with more elements than its storage, as `expand` makes: the file's size says nothing of its cost.
inline constexpr std::int64_t kExpandedElements = std::int64_t{1} << 32;

inline constexpr std::size_t kZipEntries = 200'000;
inline constexpr std::size_t kZipDirectoryBytes = std::size_t{32} << 20;
/// A zip that someone compressed may grow to `kInflationSlack` bytes plus `kInflationRatio` times its own size.
inline constexpr std::uint64_t kInflationSlack = std::uint64_t{256} << 20;
inline constexpr std::uint64_t kInflationRatio = 32;

inline constexpr std::size_t kPickleBytes = std::size_t{2} << 30;
inline constexpr std::size_t kPickleOpcodes = 4'000'000;
/// A compressed pickle may grow to `kProgramBytes` plus this many times its own size.
inline constexpr std::uint64_t kPickleInflationRatio = 4;

inline constexpr std::size_t kProgramBytes = std::size_t{64} << 20;
inline constexpr std::size_t kProgramValues = 4'000'000;
inline constexpr std::size_t kProgramDepth = 128;
/// Of one trace.
inline constexpr std::size_t kSymbols = 64;
inline constexpr std::size_t kConfirmedSizes = 262'144;
/// Over all the traces of a file.
inline constexpr std::size_t kNodes = 250'000;
inline constexpr std::size_t kValues = 1'000'000;
/// Of one op.
inline constexpr std::size_t kArguments = 256;

}  // namespace kiln::serialize::limits
