#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "runtime/support/fork_safety.h"
#include "runtime/support/shards.h"

namespace kiln::runtime {

/// A shared pointer that every call reads and few replace. Each shard hands it out under a lock and with a count of
/// references of its own, so that readers on different shards write to no cache line in common.
template <typename T>
class Published {
 public:
  using Ptr = std::shared_ptr<const T>;

  explicit Published(Ptr value = nullptr) : value_(std::move(value)), latest_(value_.get()) {}

  [[nodiscard]] Ptr load() const {
    const std::size_t shard = this_shard();
    {
      const auto lock = lock_shard(shard);
      if (copies_[shard].get() == latest_.load()) return copies_[shard];
    }
    const auto holder = std::make_shared<Holder>();
    {
      const auto lock = support::brief_lock(this);
      holder->value = value_;
    }
    Ptr copy(holder, holder->value.get());
    const auto lock = lock_shard(shard);
    // An outdated copy is left to `replace`, so that a reader never ends a value that it did not ask for.
    if (copy && !copies_[shard] && copy.get() == latest_.load()) copies_[shard] = copy;
    return copy;
  }

  /// Publishes `value` if `expected` is still the current one, and says whether it was. The caller holds `expected`, so
  /// it chooses where that ends.
  bool replace(const Ptr& expected, Ptr value) {
    {
      const auto lock = support::brief_lock(this);
      if (value_ != expected) return false;
      value_.swap(value);
      latest_ = value_.get();
    }
    for (std::size_t shard = 0; shard < kShards; ++shard) {
      const auto lock = lock_shard(shard);
      if (copies_[shard] == expected) copies_[shard].reset();
    }
    return true;
  }

 private:
  struct alignas(kCacheLineBytes) Holder {
    Ptr value;
  };

  /// Guarded by `support::brief_lock` on this object.
  Ptr value_;
  std::atomic<const T*> latest_;
  /// Each is guarded by its shard's lock.
  mutable std::array<Ptr, kShards> copies_;
};

}  // namespace kiln::runtime
