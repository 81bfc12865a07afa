#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <optional>

#include "compiler/ir/dtype.h"

namespace c10 {
class OperatorHandle;
}

namespace kiln::record {

inline bool is_autocasting() { return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU); }

/// Nothing where CPU autocast is off on this thread.
std::optional<ir::DType> autocast_dtype();

/// A trace holds the casts that autocast made, so its ops run without it.
struct WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::DispatchKey::AutocastCPU};
};

/// Whether autocast may change the op, or one that it is made of. Observers are then shown its parts.
bool autocast_reaches(const c10::OperatorHandle& op);

/// A cast from autocast's cache would look like a tensor from nowhere.
void without_cached_casts(c10::function_ref<void()> run);

}  // namespace kiln::record
