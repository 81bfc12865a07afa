#include "runtime/follow/pace.h"

#include <algorithm>

namespace kiln::follow {

void Pace::note(const FollowedRun& run) {
  // The estimate is too rough to judge a call of a few ops.
  constexpr std::int64_t kClearLoss = 8000;
  // A model with branches needs some calls to show them all. After a rest, the tree knows them already.
  constexpr std::int64_t kLossesBeforeFirstRest = 16;
  constexpr std::int64_t kLossesBeforeLaterRests = 4;
  constexpr std::int64_t kFirstRest = 256;
  constexpr std::int64_t kMostDoublings = 8;
  if (run.gain > -kClearLoss) {
    if (losses_ > 0) --losses_;
    return;
  }
  if (++losses_ < (rests_taken_ == 0 ? kLossesBeforeFirstRest : kLossesBeforeLaterRests)) return;
  losses_ = 0;
  is_rest_new_ = true;
  rest_left_ = kFirstRest << std::min(2 * rests_taken_++, kMostDoublings);
}

}  // namespace kiln::follow
