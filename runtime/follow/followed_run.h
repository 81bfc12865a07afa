#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/follow/footprint.h"

namespace kiln::follow {

/// What came of following one run of the user's code.
struct FollowedRun {
  std::int64_t plans_run = 0;
  /// Segments that had no plan yet.
  std::int64_t unplanned = 0;
  /// Why a plan could not be built, if one could not.
  std::string failure;
  /// The ops that ran at once and computed something, once the run had begun to learn.
  std::vector<const c10::FunctionSchema*> left_to_aten;
  /// About how much sooner than eager's the run ended, in nanoseconds.
  std::int64_t gain = 0;
  /// Empty unless it was asked for.
  Footprint footprint;
};

}  // namespace kiln::follow
