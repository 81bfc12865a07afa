#pragma once

#include <c10/core/StorageImpl.h>

namespace kiln::runtime {

/// Whether a storage lies in a copy-on-write mapping of a file, as mapped weights do. False where the system won't say.
bool is_privately_mapped(c10::StorageImpl& storage);

}  // namespace kiln::runtime
