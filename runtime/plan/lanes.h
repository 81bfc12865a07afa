#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "compiler/trace/fork_safety.h"

// What every call writes is kept once for each lane, so that threads which call one wrapper do not slow one another.
namespace kiln::runtime {

constexpr std::size_t kLanes = 16;
constexpr std::size_t kCacheLineBytes = 64;

/// Threads get the lanes in turn.
inline std::size_t this_lane() {
  static std::atomic<std::size_t> threads = 0;
  thread_local const std::size_t lane = threads++ % kLanes;
  return lane;
}

/// A `trace::brief_lock` that no other lane's is the same as, since neighbouring addresses get different mutexes.
[[nodiscard]] inline std::unique_lock<std::mutex> lock_lane(std::size_t lane) {
  static const std::array<char, kLanes> owners{};
  return trace::brief_lock(&owners[lane]);
}

class LaneCounter {
 public:
  void increment() { counts_[this_lane()].value.fetch_add(1, std::memory_order_relaxed); }

  [[nodiscard]] std::int64_t total() const {
    std::int64_t total = 0;
    for (const Count& count : counts_) total += count.value.load(std::memory_order_relaxed);
    return total;
  }

 private:
  struct alignas(kCacheLineBytes) Count {
    std::atomic<std::int64_t> value = 0;
  };
  std::array<Count, kLanes> counts_;
};

}  // namespace kiln::runtime
