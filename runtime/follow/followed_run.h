#pragma once

#include <cstdint>

#include "runtime/follow/footprint.h"

namespace kiln::follow {

/// What came of following one run of the user's code.
struct FollowedRun {
  std::int64_t plans_run = 0;
  /// Segments that had no plan yet.
  std::int64_t unplanned = 0;
  /// About how much sooner than eager's the run ended, in nanoseconds.
  std::int64_t gain = 0;
  /// Empty unless it was asked for.
  Footprint footprint;
};

}  // namespace kiln::follow
