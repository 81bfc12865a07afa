#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

// Two records of what some memory held. Ask each only while the memory that it was made from is in place.
namespace kiln::runtime {

/// One of `count` even shares of some work.
struct CheckedPart {
  std::size_t index = 0;
  std::size_t count = 1;

  [[nodiscard]] std::size_t begin(std::size_t items) const { return items * index / count; }
  [[nodiscard]] std::size_t end(std::size_t items) const { return items * (index + 1) / count; }
  [[nodiscard]] bool is_empty(std::size_t items) const { return begin(items) == end(items); }
};

/// A checksum of each block, so that threads or successive calls can share the checking.
class BlockChecksums {
 public:
  BlockChecksums() = default;
  explicit BlockChecksums(std::span<const std::byte> bytes);

  [[nodiscard]] bool hold(std::span<const std::byte> bytes, CheckedPart share = {}) const;
  [[nodiscard]] bool operator==(const BlockChecksums&) const = default;

  static constexpr std::size_t count_for(std::size_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

 private:
  static constexpr std::size_t kBlockBytes = 16 << 10;

  static std::uint64_t sum_of(std::span<const std::byte> bytes, std::size_t block);

  std::vector<std::uint64_t> sums_;
};

/// A copy of a few bytes from each end, which shows at once that the memory has been written all over.
class Sample {
 public:
  Sample() = default;
  explicit Sample(std::span<const std::byte> bytes);

  [[nodiscard]] bool holds() const {
    if (size_ == kPieceBytes) return pieces_hold(kPieceBytes);
    return size_ == 0 || pieces_hold(size_);
  }

 private:
  static constexpr std::size_t kPieceBytes = 32;

  [[nodiscard]] bool pieces_hold(std::size_t size) const {
    return std::memcmp(places_[0], pieces_[0].data(), size) == 0 &&
           std::memcmp(places_[1], pieces_[1].data(), size) == 0;
  }

  std::size_t size_ = 0;
  std::array<const std::byte*, 2> places_{};
  std::array<std::array<std::byte, kPieceBytes>, 2> pieces_{};
};

}  // namespace kiln::runtime
