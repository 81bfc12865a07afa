#include "runtime/support/checksum.h"

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstring>

// Each block gets UMAC's NH hash: the sum of (a + key) * (b + key) over its pairs of 32-bit words. The keys are random,
// because with keys in a progression, exchanging two rows of an identity matrix would leave the sum as it was.
namespace kiln::support {
namespace {

constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kBlockBytes = 4096;

/// SplitMix64's permutation.
constexpr std::uint64_t scramble(std::uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9U;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EBU;
  return word ^ (word >> 31U);
}

constexpr std::uint64_t key_at(std::uint64_t position) { return scramble((position + 1) * 0x9E3779B97F4A7C15U); }

alignas(kLineBytes) constexpr auto kKeys = [] {
  std::array<std::uint64_t, kBlockBytes / sizeof(std::uint64_t)> keys{};
  for (std::size_t i = 0; i < keys.size(); ++i) keys[i] = key_at(i);
  return keys;
}();

/// These sum `size` bytes, which are whole lines.
using SumLines = std::uint64_t (*)(const std::byte* data, const std::byte* keys, std::size_t size);

std::uint64_t add_lanes(__m128i sums) { return _mm_cvtsi128_si64(_mm_add_epi64(sums, _mm_unpackhi_epi64(sums, sums))); }

[[gnu::target("avx2")]] std::uint64_t add_lanes(__m256i sums) {
  return add_lanes(_mm_add_epi64(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1)));
}

std::uint64_t sum_with_sse2(const std::byte* data, const std::byte* keys, std::size_t size) {
  __m128i sums = _mm_setzero_si128();
#pragma GCC unroll 4
  for (std::size_t at = 0; at < size; at += sizeof(sums)) {
    const __m128i words = _mm_add_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(data + at)),
                                        _mm_load_si128(reinterpret_cast<const __m128i*>(keys + at)));
    sums = _mm_add_epi64(sums, _mm_mul_epu32(words, _mm_srli_epi64(words, 32)));
  }
  return add_lanes(sums);
}

[[gnu::target("avx2")]] std::uint64_t sum_with_avx2(const std::byte* data, const std::byte* keys, std::size_t size) {
  __m256i sums = _mm256_setzero_si256();
#pragma GCC unroll 4
  for (std::size_t at = 0; at < size; at += sizeof(sums)) {
    const __m256i words = _mm256_add_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(data + at)),
                                           _mm256_load_si256(reinterpret_cast<const __m256i*>(keys + at)));
    sums = _mm256_add_epi64(sums, _mm256_mul_epu32(words, _mm256_srli_epi64(words, 32)));
  }
  return add_lanes(sums);
}

[[gnu::target("avx512f")]] std::uint64_t sum_with_avx512(const std::byte* data, const std::byte* keys,
                                                         std::size_t size) {
  // With GCC 12, the forms that take no mask each give a false warning about an uninitialised value.
  constexpr __mmask8 kAll = 0xFF;
  __m512i sums = _mm512_setzero_si512();
#pragma GCC unroll 4
  for (std::size_t at = 0; at < size; at += sizeof(sums)) {
    const __m512i words = _mm512_add_epi32(_mm512_loadu_si512(data + at), _mm512_load_si512(keys + at));
    sums = _mm512_add_epi64(sums, _mm512_maskz_mul_epu32(kAll, words, _mm512_maskz_srli_epi64(kAll, words, 32)));
  }
  return add_lanes(
      _mm256_add_epi64(_mm512_maskz_extracti64x4_epi64(kAll, sums, 0), _mm512_maskz_extracti64x4_epi64(kAll, sums, 1)));
}

std::uint64_t sum_block(std::span<const std::byte> block, SumLines sum_lines) {
  const auto* keys = reinterpret_cast<const std::byte*>(kKeys.data());
  const std::size_t in_lines = block.size() / kLineBytes * kLineBytes;
  const std::uint64_t sum = sum_lines(block.data(), keys, in_lines);
  if (in_lines == block.size()) return sum;
  std::array<std::byte, kLineBytes> last{};
  std::memcpy(last.data(), block.data() + in_lines, block.size() - in_lines);
  return sum + sum_lines(last.data(), keys + in_lines, kLineBytes);
}

}  // namespace

std::uint64_t checksum(std::span<const std::byte> bytes, std::int64_t vector_bytes, ChecksumPart part) {
  const SumLines sum_lines = vector_bytes >= 64 ? sum_with_avx512 : vector_bytes >= 32 ? sum_with_avx2 : sum_with_sse2;
  const std::size_t blocks = (bytes.size() + kBlockBytes - 1) / kBlockBytes;
  const std::size_t end = blocks * (part.index + 1) / part.count;
  std::uint64_t sum = 0;
  for (std::size_t block = blocks * part.index / part.count; block < end; ++block) {
    const std::span<const std::byte> rest = bytes.subspan(block * kBlockBytes);
    sum += scramble(sum_block(rest.first(std::min(rest.size(), kBlockBytes)), sum_lines) + key_at(block));
  }
  return sum;
}

}  // namespace kiln::support
