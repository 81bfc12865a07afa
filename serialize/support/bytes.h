#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "serialize/support/errors.h"

namespace kiln::serialize {

static_assert(std::endian::native == std::endian::little, "zip, pickle and tensor data are copied as they are");

/// Appends little-endian integers, each as wide as its type.
template <typename... Integers>
void append_integers(std::string& bytes, Integers... values) {
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
}

/// Reads a run of bytes from the front, and throws `FormatError` instead of passing its end.
class ByteCursor {
 public:
  /// `what` names the bytes in that error.
  ByteCursor(std::string_view bytes, const char* what) : rest_(bytes), what_(what) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail_damaged(std::string(what_) + " ends too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <typename Integer>
  Integer integer() {
    std::array<char, sizeof(Integer)> bytes{};
    take(bytes.size()).copy(bytes.data(), bytes.size());
    return std::bit_cast<Integer>(bytes);
  }

 private:
  std::string_view rest_;
  const char* what_;
};

}  // namespace kiln::serialize
