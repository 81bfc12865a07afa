#include "serialize/support/text.h"

#include <array>
#include <bit>
#include <cstddef>
#include <optional>

namespace kiln::serialize {
namespace {

struct CodePoint {
  char32_t value = 0;
  std::size_t length = 0;
};

std::optional<CodePoint> first_code_point(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return CodePoint{lead, 1};
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return std::nullopt;
  char32_t value = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return std::nullopt;
    value = (value << 6) | (byte & 0x3F);
  }
  constexpr std::array<char32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = value >= 0xD800 && value <= 0xDFFF;
  if (value < kLeastOfLength.at(length) || value > 0x10FFFF || surrogate) return std::nullopt;
  return CodePoint{value, length};
}

/// Control characters, and those that break the line or reverse the text around them.
bool steers_terminal(char32_t c) {
  return c < 0x20 || (c >= 0x7F && c < 0xA0) || (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const auto point = first_code_point(text);
    if (!point) return false;
    text.remove_prefix(point->length);
  }
  return true;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const auto point = first_code_point(text);
    if (point && !steers_terminal(point->value)) {
      result += text.substr(0, point->length);
      text.remove_prefix(point->length);
    } else {
      const auto byte = static_cast<unsigned char>(text.front());
      result += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
      text.remove_prefix(1);
    }
  }
  return result;
}

std::string in_quotes(std::string_view name) {
  constexpr std::size_t kLongest = 200;
  return "'" + printable(name.substr(0, kLongest)) + (name.size() > kLongest ? "...'" : "'");
}

}  // namespace kiln::serialize
