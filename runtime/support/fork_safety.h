#pragma once

#include <mutex>
#include <shared_mutex>

namespace kiln::support {

/// Locks a mutex chosen by `owner`, which `fork` never leaves held in the child. Hold it for a few steps only: take no
/// second one, and destroy nothing under it that may need Python's lock.
[[nodiscard]] std::unique_lock<std::mutex> brief_lock(const void* owner);

/// Makes `fork` wait, so that long work which takes locks of its own is never cut in two. It does not nest.
[[nodiscard]] std::shared_lock<std::shared_mutex> delay_fork();

/// Whether this process came from `fork` with kiln loaded, after which an OpenMP pool may hang.
bool in_forked_child();

/// The same, whenever kiln was loaded. A parent without it often has no pool, so this is only a reason for caution.
bool came_from_any_fork();

/// Sets PyTorch to one thread, once, in a forked child. The OpenMP of PyPI's PyTorch hangs in the pool of its parent,
/// which kiln may have started, and a recorded run, a fallback and MKL go by PyTorch's own setting.
void leave_parents_pool();

}  // namespace kiln::support
