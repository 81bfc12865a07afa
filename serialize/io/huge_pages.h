#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace kiln::serialize {

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// For memory that is about to be filled whole, so that none is wasted. It spares most page faults, where the system
/// agrees.
inline void prefer_huge_pages(void* start, std::size_t size) {
  if (std::align(kHugePageBytes, kHugePageBytes, start, size) == nullptr) return;
  ::madvise(start, size - (size % kHugePageBytes), MADV_HUGEPAGE);
}

}  // namespace kiln::serialize
