#pragma once

#include <cstdint>
#include <string_view>

namespace kiln::serialize {

/// The zip format's CRC-32 of some bytes and then `more`, given that of the first (0 for none).
std::uint32_t extend_checksum(std::uint32_t checksum, std::string_view more);

}  // namespace kiln::serialize
