#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "runtime/support/fork_safety.h"

// What every call writes is kept once for each shard, so that threads which call one wrapper do not slow one another.
namespace kiln::runtime {

constexpr std::size_t kShards = 16;
constexpr std::size_t kCacheLineBytes = 64;

/// Threads get the shards in turn.
inline std::size_t this_shard() {
  static std::atomic<std::size_t> threads = 0;
  thread_local const std::size_t shard = threads++ % kShards;
  return shard;
}

/// A `support::brief_lock` that no other shard's is the same as, since neighbouring addresses get different mutexes.
[[nodiscard]] inline std::unique_lock<std::mutex> lock_shard(std::size_t shard) {
  static const std::array<char, kShards> owners{};
  return support::brief_lock(&owners[shard]);
}

class ShardCounter {
 public:
  void increment() { counts_[this_shard()].value.fetch_add(1, std::memory_order_relaxed); }

  [[nodiscard]] std::int64_t total() const {
    std::int64_t total = 0;
    for (const Count& count : counts_) total += count.value.load(std::memory_order_relaxed);
    return total;
  }

 private:
  struct alignas(kCacheLineBytes) Count {
    std::atomic<std::int64_t> value = 0;
  };
  std::array<Count, kShards> counts_;
};

}  // namespace kiln::runtime
