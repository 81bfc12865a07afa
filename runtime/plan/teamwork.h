#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>

#include "platform/cpu.h"

// How the threads of a region keep in step. They wait for work to be finished, never for one another to arrive, so a
// thread that is slow, or that the system has put aside, holds up no more than the chunk that it has begun.
namespace kiln::runtime {

/// Counts the chunks that have been finished since the region began.
class alignas(64) Progress {
 public:
  void add(std::int64_t chunks) {
    if (chunks > 0) finished_.fetch_add(chunks, std::memory_order_release);
  }

  /// Whether `chunks` were finished within a few microseconds.
  [[nodiscard]] bool soon_reaches(std::int64_t chunks) const {
    for (int spins = 0; spins < kSpins; ++spins) {
      if (finished_.load(std::memory_order_acquire) >= chunks) return true;
      platform::pause();
    }
    return false;
  }

  void wait_for(std::int64_t chunks) const {
    // The thread that is awaited may need this core.
    for (int rounds = 0; !soon_reaches(chunks); ++rounds) {
      if (rounds >= kRoundsBeforeYielding) std::this_thread::yield();
    }
  }

 private:
  static constexpr int kSpins = 128;
  static constexpr int kRoundsBeforeYielding = 16;
  std::atomic<std::int64_t> finished_ = 0;
};

/// One thread's chunks of a step. It takes them from one end, so that its data stay in its own cache, and threads
/// that have finished take them from the other.
class alignas(64) ChunkQueue {
 public:
  /// The queue is full again for each new `step`, which is asked for only once the steps before it are finished.
  std::optional<std::int64_t> take(std::uint32_t step, std::int64_t chunks, bool from_front) {
    Taken seen = taken_.load(std::memory_order_relaxed);
    for (;;) {
      Taken next = seen.step == step ? seen : Taken{step};
      if (seen.step > step || next.front + next.back == chunks) return std::nullopt;
      const std::int64_t chunk = from_front ? next.front++ : chunks - ++next.back;
      if (taken_.compare_exchange_weak(seen, next, std::memory_order_relaxed)) return chunk;
    }
  }

 private:
  struct alignas(8) Taken {
    std::uint32_t step;
    std::uint16_t front;
    std::uint16_t back;
  };
  std::atomic<Taken> taken_{Taken{}};
};

}  // namespace kiln::runtime
