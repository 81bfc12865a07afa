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
  bool rests() { return rest_left_ > 0 && rest_left_.fetch_sub(1) > 0; }
  /// Whether it rests, and this is not one of the few calls that look at whether anything has changed.
  [[nodiscard]] bool is_deep_in_rest() const { return rest_left_ > 0 && rest_left_ % 64 != 0; }
  /// True once for each rest.
  bool has_just_begun_to_rest() { return is_rest_new_ && is_rest_new_.exchange(false); }
  void note(const FollowedRun& run);
  void reset() { rest_left_ = losses_ = rests_taken_ = 0; }

 private:
  std::atomic<std::int64_t> rest_left_ = 0;
  std::atomic<bool> is_rest_new_ = false;
  std::atomic<std::int64_t> losses_ = 0;
  std::atomic<std::int64_t> rests_taken_ = 0;
};

}  // namespace kiln::follow
