#pragma once

#include <c10/core/Storage.h>

#include <cstdint>

namespace kiln::runtime {

/// For memory that is kept and read in full again and again, as packed weights are. Reading it from ordinary pages can
/// cost a third of the memory's bandwidth, and most matrices are smaller than a huge page. So they share such pages.
c10::Storage allocate_resident_storage(std::int64_t bytes);

}  // namespace kiln::runtime
