#pragma once

#include <c10/util/FunctionRef.h>

#include <string>

#include "runtime/call.h"
#include "runtime/store.h"

namespace kiln::runtime {

struct ReplayHandlers {
  /// Is given the host's call with a loaded trace as its original. Where a value guard of that trace misses, the run
  /// has no effect, an exception passes through this handler, and it is called again with the next trace.
  c10::function_ref<Outcome(Call&)> serve;
  /// Starts over with a call that was adapted to the traces: its inputs copied to their strides, or gradients turned
  /// off.
  c10::function_ref<Outcome(Call&)> restart;
};

/// Serves a call of a wrapper that has no original. The outcome always has a trace, unless `restart` gave none. Throws
/// `InputMismatch` where no loaded trace fits; `name` is the model's.
Outcome serve_from_loaded(const std::string& name, Call& call, const Store::Version& version, ReplayHandlers handlers);

}  // namespace kiln::runtime
