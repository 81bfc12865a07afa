#pragma once

#include <immintrin.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>

// How the threads of a region keep in step.
namespace kiln::runtime {

class alignas(64) SpinBarrier {
 public:
  /// `expected` is the number of threads times the number of barriers so far, this one included.
  void arrive_and_wait(std::int64_t expected) {
    arrivals_.fetch_add(1, std::memory_order_acq_rel);
    for (std::int64_t spins = 0; arrivals_.load(std::memory_order_acquire) < expected; ++spins) {
      if (spins < kSpinsBeforeYielding) {
        _mm_pause();
      } else {
        // The thread that is awaited may need this core.
        std::this_thread::yield();
      }
    }
  }

 private:
  static constexpr std::int64_t kSpinsBeforeYielding = 2'000;
  std::atomic<std::int64_t> arrivals_ = 0;
};

/// One thread's chunks of a step. It takes them from the front, so that its data stay in its own cache, and threads
/// that have finished take them from the back, so that a slow core does not hold the others up.
class alignas(64) ChunkQueue {
 public:
  /// The queue is full again for each new `step`. A barrier lies between two steps.
  std::optional<std::int64_t> take(std::uint32_t step, std::int64_t chunks, bool from_front) {
    Taken seen = taken_.load(std::memory_order_relaxed);
    for (;;) {
      Taken next = seen.step == step ? seen : Taken{step};
      if (next.front + next.back == chunks) return std::nullopt;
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
