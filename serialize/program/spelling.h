#pragma once

#include <array>
#include <string_view>

/// How the program spells enumerators, in the order of their numbers.
namespace kiln::serialize::spelling {

inline constexpr std::array<std::string_view, 4> kTableKinds = {"parameter", "buffer", "non_persistent_buffer",
                                                                "constant"};
inline constexpr std::array<std::string_view, 7> kTreeKinds = {"tensor", "constant", "tuple", "list",
                                                               "dict",   "record",   "call"};
inline constexpr std::array<std::string_view, 4> kPrecisions = {"full", "bfloat16", "int8", "int4"};
/// The first two and the real constant have forms of their own.
inline constexpr std::array<const char*, 18> kExpressionKinds = {
    "",      "symbol",    "add",  "subtract",      "multiply", "floor_divide", "modulo", "min",   "max",
    "equal", "not_equal", "less", "less_or_equal", "float",    "divide",       "power",  "floor", "truncate"};

}  // namespace kiln::serialize::spelling
