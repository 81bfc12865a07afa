#pragma once

#include <ATen/core/TensorBody.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/plan/weight_watch.h"
#include "runtime/support/shards.h"

namespace kiln::runtime {

/// The watches on some of a call's captures, which are asked together.
class WeightWatches {
 public:
  /// A pointer that was taken before a watch began has no holder to count. So each call also checks one share of the
  /// memory that is not exposed, and this many calls on a thread check all of it.
  static constexpr std::size_t kCallsPerRotation = 512;

  /// Watches the captures at `positions`. It keeps those of `earlier`, on the same positions, that still hold.
  WeightWatches(std::span<const at::Tensor> captures, std::span<const std::size_t> positions, bool frozen,
                const WeightWatches* earlier = nullptr);

  [[nodiscard]] const WeightWatch& operator[](std::size_t index) const { return watches_[index].watch; }

  /// Whether each is unchanged. Checksums that are worth it are shared among `threads`, which is as in `Options`.
  [[nodiscard]] bool unchanged(std::span<const at::Tensor> captures, int threads) const;

  /// Whether `unchanged` on one thread asks nothing of the system. It does for a mapped file, and to end an exposure.
  [[nodiscard]] bool are_real_time() const { return files_.empty() && exposed_bytes_ == 0; }

  /// Call it once the weights have been read. One that changed meanwhile then counts as changed, even if it changes
  /// back.
  void end_reading(int threads) const;

 private:
  struct Placed {
    std::size_t position;
    WeightWatch watch;
  };
  struct alignas(kCacheLineBytes) ShardCalls {
    /// Threads that share a shard may lose a count, which only repeats a share.
    std::atomic<std::uint64_t> count = 0;
  };

  [[nodiscard]] CheckedPart share_of(std::size_t index, std::uint64_t call) const;
  [[nodiscard]] bool tripwires_are_intact() const;
  [[nodiscard]] bool exposed_checksums_hold(int threads) const;
  /// The exposed watches that nobody else can be writing to any more.
  [[nodiscard]] std::vector<const WeightWatch*> find_reclaimed(std::span<const at::Tensor> captures,
                                                               std::uint64_t call) const;
  void count_exposed_bytes() const;

  std::vector<Placed> watches_;
  std::vector<const MappedFile*> files_;
  /// Where the rotation of the earlier watches had got to.
  std::uint64_t first_turn_ = 0;
  mutable std::atomic<std::int64_t> exposed_bytes_ = 0;
  /// `Tripwire::epoch_of_all` when each tripwire was last found intact.
  mutable std::atomic<std::uint64_t> intact_at_ = 0;
  /// The first call on a shard that may ask the host for a census.
  mutable std::atomic<std::uint64_t> next_census_ = 0;
  mutable std::array<ShardCalls, kShards> calls_;
};

}  // namespace kiln::runtime
