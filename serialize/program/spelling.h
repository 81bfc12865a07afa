#pragma once

#include <array>
#include <string_view>

/// How the program spells enumerators, in the order of their numbers.
namespace kiln::serialize::spelling {

inline constexpr std::array<std::string_view, 4> kTableKinds = {"parameter", "buffer", "non_persistent_buffer",
                                                                "constant"};
inline constexpr std::array<std::string_view, 7> kTreeKinds = {"tensor", "constant", "tuple", "list",
                                                               "dict",   "record",   "call"};

}  // namespace kiln::serialize::spelling
