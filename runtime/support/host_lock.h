#pragma once

#include <c10/util/FunctionRef.h>

namespace kiln::support {

/// Runs work without the host's global lock, whether or not the thread holds that.
using Unlocker = void (*)(c10::function_ref<void()> work);

/// A host that has such a lock sets this before any call.
inline Unlocker& without_host_lock() noexcept {
  static Unlocker unlocker = [](c10::function_ref<void()> work) { work(); };
  return unlocker;
}

}  // namespace kiln::support
