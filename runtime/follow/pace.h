#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/follow/followed_run.h"

namespace kiln::follow {

/// Stops following calls that keep losing by it, and tries again ever more seldom. Many threads may use it at once, and
/// an update that they lose between them does no harm.
class Pace {
 public:
  /// Whether this call is to run as eager's does.
  bool rests() { return rest_left_ > 0 && rest_left_-- > 0; }
  void note(const FollowedRun& run);
  void reset() { rest_left_ = losses_ = rests_taken_ = 0; }

 private:
  std::atomic<std::int64_t> rest_left_ = 0;
  std::atomic<std::int64_t> losses_ = 0;
  std::atomic<std::int64_t> rests_taken_ = 0;
};

}  // namespace kiln::follow
