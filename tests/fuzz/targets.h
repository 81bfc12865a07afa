#pragma once

#include <string_view>

/// Each gives any bytes to one of kiln's parsers, and returns whether it accepted them. It throws, or trips a
/// sanitizer, only where the parser is at fault.
namespace kiln::fuzz {

/// The bytes are the pickle of a zip whose checksums are right, and which has the storages "0" to "3" of 16 bytes each.
bool pickle(std::string_view bytes);
bool program(std::string_view bytes);
bool zip(std::string_view bytes);
bool npy(std::string_view bytes);

}  // namespace kiln::fuzz
