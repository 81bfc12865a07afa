// xxHash picks its instructions as it is compiled, so this file alone is compiled for AVX2. It must use no inline
// function of C++'s, whose copy from here the linker could give to every caller.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "runtime/support/checksum.h"

namespace kiln::support {

std::uint64_t checksum_with_avx2(const void* data, std::size_t size) { return XXH3_64bits(data, size); }

}  // namespace kiln::support
