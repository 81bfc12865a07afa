#include "serialize/zip/checksum.h"

#include <immintrin.h>
#include <zlib.h>

#include <array>
#include <cstddef>

namespace kiln::serialize {
namespace {

constexpr std::size_t kLaneBytes = 16;
constexpr std::size_t kFoldBytes = 4 * kLaneBytes;

/// x^exponent modulo the CRC polynomial, in the bit order in which a carry-less product lines up with the message.
constexpr std::int64_t fold_factor(std::size_t exponent) {
  std::uint32_t remainder = 0x80000000U;
  for (std::size_t i = 0; i < exponent; ++i) remainder = (remainder >> 1) ^ ((remainder & 1) != 0 ? 0xEDB88320U : 0);
  return std::int64_t{remainder} << 1;
}

std::uint32_t table_checksum(std::uint32_t checksum, const char* bytes, std::size_t count) {
  // zlib answers a null pointer with the checksum of nothing.
  if (count == 0) return checksum;
  return static_cast<std::uint32_t>(crc32_z(checksum, reinterpret_cast<const Bytef*>(bytes), count));
}

__m128i load_lane(const char* block, std::size_t lane) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(block + (lane * kLaneBytes)));
}

[[gnu::target("pclmul")]] __m128i fold_lane(__m128i lane, __m128i next) {
  constexpr std::int64_t kLow = fold_factor((8 * kFoldBytes) + 32);
  constexpr std::int64_t kHigh = fold_factor((8 * kFoldBytes) - 32);
  const __m128i factors = _mm_set_epi64x(kHigh, kLow);
  return _mm_clmulepi64_si128(lane, factors, 0x00) ^ _mm_clmulepi64_si128(lane, factors, 0x11) ^ next;
}

/// Folds whole blocks into one that has the same remainder, and leaves that one to the table.
[[gnu::target("pclmul")]] std::uint32_t folded_checksum(std::uint32_t checksum, std::string_view blocks) {
  const char* block = &blocks.front();
  __m128i a = load_lane(block, 0) ^ _mm_cvtsi32_si128(static_cast<int>(~checksum));
  __m128i b = load_lane(block, 1);
  __m128i c = load_lane(block, 2);
  __m128i d = load_lane(block, 3);
  for (std::size_t offset = kFoldBytes; offset < blocks.size(); offset += kFoldBytes) {
    block = &blocks[offset];
    a = fold_lane(a, load_lane(block, 0));
    b = fold_lane(b, load_lane(block, 1));
    c = fold_lane(c, load_lane(block, 2));
    d = fold_lane(d, load_lane(block, 3));
  }
  const std::array<long long, 8> folded = {a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[1]};
  return table_checksum(~0U, reinterpret_cast<const char*>(folded.data()), kFoldBytes);
}

}  // namespace

// zlib's table is slower than reading a cached file, and `torch.load` checks nothing, so it alone would make a load
// the slower of the two.
std::uint32_t extend_checksum(std::uint32_t checksum, std::string_view more) {
  const std::size_t blocks = more.size() / kFoldBytes;
  if (blocks > 1 && __builtin_cpu_supports("pclmul")) {
    checksum = folded_checksum(checksum, more.substr(0, blocks * kFoldBytes));
    more.remove_prefix(blocks * kFoldBytes);
  }
  return table_checksum(checksum, more.data(), more.size());
}

}  // namespace kiln::serialize
