#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "compiler/trace/fork_safety.h"
#include "runtime/plan/lanes.h"

namespace kiln::runtime {

/// A shared pointer that every call reads and few replace. Each lane hands it out under a lock and with a count of
/// references of its own, so that readers on different lanes write to no cache line in common.
template <typename T>
class Published {
 public:
  using Ptr = std::shared_ptr<const T>;

  explicit Published(Ptr value = nullptr) : value_(std::move(value)), latest_(value_.get()) {}

  [[nodiscard]] Ptr load() const {
    const std::size_t lane = this_lane();
    {
      const auto lock = lock_lane(lane);
      if (copies_[lane].get() == latest_.load()) return copies_[lane];
    }
    const auto holder = std::make_shared<Holder>();
    {
      const auto lock = trace::brief_lock(this);
      holder->value = value_;
    }
    Ptr copy(holder, holder->value.get());
    const auto lock = lock_lane(lane);
    // An outdated copy is left to `replace`, so that a reader never ends a value that it did not ask for.
    if (copy && !copies_[lane] && copy.get() == latest_.load()) copies_[lane] = copy;
    return copy;
  }

  /// Publishes `value` if `expected` is still the current one, and says whether it was. The caller holds `expected`, so
  /// it chooses where that ends.
  bool replace(const Ptr& expected, Ptr value) {
    {
      const auto lock = trace::brief_lock(this);
      if (value_ != expected) return false;
      value_.swap(value);
      latest_ = value_.get();
    }
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      const auto lock = lock_lane(lane);
      if (copies_[lane] == expected) copies_[lane].reset();
    }
    return true;
  }

 private:
  struct alignas(kCacheLineBytes) Holder {
    Ptr value;
  };

  /// Guarded by `trace::brief_lock` on this object.
  Ptr value_;
  std::atomic<const T*> latest_;
  /// Each is guarded by its lane's lock.
  mutable std::array<Ptr, kLanes> copies_;
};

}  // namespace kiln::runtime
