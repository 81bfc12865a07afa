#pragma once

#include <cstddef>

/// kiln's attribute of a `torch::save` archive is a tuple: the items of the saved dict, in their order. Each dict of
/// tensors is a tuple of names and tensors in turn. Without an original, the last two items are left out.
namespace kiln::serialize::archive_layout {

inline constexpr const char* kAttribute = "_kiln";

inline constexpr std::size_t kFormat = 0;
inline constexpr std::size_t kProgram = 1;
inline constexpr std::size_t kStateDict = 2;
inline constexpr std::size_t kConstants = 3;
inline constexpr std::size_t kOriginal = 4;
inline constexpr std::size_t kOriginalTensors = 5;

}  // namespace kiln::serialize::archive_layout
