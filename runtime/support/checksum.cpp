#include "runtime/support/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace kiln::support {

std::uint64_t checksum(std::span<const std::byte> bytes) {
  return (__builtin_cpu_supports("avx2") ? checksum_with_avx2 : XXH3_64bits)(bytes.data(), bytes.size());
}

}  // namespace kiln::support
