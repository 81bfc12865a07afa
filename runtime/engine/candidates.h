#pragma once

#include <c10/util/SmallVector.h>

#include <cstddef>

#include "runtime/engine/call.h"
#include "runtime/engine/store.h"
#include "runtime/engine/trace_budget.h"

namespace kiln::runtime {

/// The stored entries that bear on one call. They live as long as the version does.
struct Candidates {
  /// Where the original is about to run as eager's does, a refusal that has gone out of date costs only speed. It is
  /// then enough to `glance` at its guard.
  Candidates(Call& call, const Store::Version& version, bool glances = false);

  [[nodiscard]] bool has_all_sides() const { return planned.size() >= TraceBudget::kMostSides; }

  /// The sides of the value guards, the one last used first. All their other guards hold.
  c10::SmallVector<const Entry*, TraceBudget::kMostSides> planned;
  const Entry* unplanned = nullptr;
  /// Entries for such a call that the model's state left behind before they had repaid their traces.
  c10::SmallVector<const Entry*, 4> outdated;
  /// A pause in tracing such calls that is over.
  const Entry* past_pause = nullptr;
};

}  // namespace kiln::runtime
