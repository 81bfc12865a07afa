#include "runtime/plan/weight_watches.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include <algorithm>

#include "runtime/record/tripwire.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

constexpr std::int64_t kBytesWorthAThread = 256 << 10;
/// Checksumming this much takes a good part of the time of a census.
constexpr std::uint64_t kBytesWorthACensus = 256 << 20;
constexpr std::uint64_t kCallsPerCount = 8;

}  // namespace

WeightWatches::WeightWatches(std::span<const at::Tensor> captures, std::span<const std::size_t> positions, bool frozen,
                             const WeightWatches* earlier) {
  // The rotation goes on, or a weight that changes on every call would keep it from ever reaching the others.
  const std::uint64_t last_call = earlier != nullptr ? earlier->calls_[this_shard()].count - 1 : 0;
  if (earlier != nullptr) first_turn_ = earlier->first_turn_ + last_call + 1;
  watches_.reserve(positions.size());
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const at::Tensor& weight = captures[positions[i]];
    const WeightWatch* known = earlier != nullptr ? &(*earlier)[i] : nullptr;
    const bool holds = known != nullptr && known->unchanged(weight, earlier->share_of(i, last_call));
    watches_.push_back(
        {positions[i], holds ? *known : WeightWatch(weight, frozen, known != nullptr && known->has_failed())});
    const MappedFile* file = watches_.back().watch.file();
    if (file != nullptr && std::ranges::count(files_, file) == 0) files_.push_back(file);
  }
  // The plan reads the other captures where they lie.
  for (const MappedFile* file : files_) {
    for (const at::Tensor& capture : captures) file->require_in_file(support::bytes_of(capture));
  }
  count_exposed_bytes();
}

bool WeightWatches::unchanged(std::span<const at::Tensor> captures, int threads) const {
  std::atomic<std::uint64_t>& calls = calls_[this_shard()].count;
  const std::uint64_t call = calls.load(std::memory_order_relaxed);
  calls.store(call + 1, std::memory_order_relaxed);

  // The files come before any read of the memory, which is fatal past the end of one.
  if (!std::ranges::all_of(files_, &MappedFile::is_unchanged)) return false;
  for (const auto& [position, watch] : watches_) {
    if (!watch.is_in_place(captures[position])) return false;
    if (watch.has_tripwire_ && !watch.allocation_->has_materializer()) return false;
    if (!watch.sample_.holds()) return false;
  }
  if (!tripwires_are_intact()) return false;
  for (std::size_t i = 0; i < watches_.size(); ++i) {
    const WeightWatch& watch = watches_[i].watch;
    const CheckedPart share = share_of(i, call);
    if (!share.is_empty(BlockChecksums::count_for(watch.bytes_.size())) && !watch.checksums_hold(share)) return false;
  }
  if (exposed_bytes_ == 0) return true;

  // In this order, a holder's last write is seen.
  const std::vector<const WeightWatch*> reclaimed = find_reclaimed(captures, call);
  if (!exposed_checksums_hold(threads)) return false;
  for (const WeightWatch* watch : reclaimed) watch->trust();
  if (call % kCallsPerCount == 0) count_exposed_bytes();
  return true;
}

void WeightWatches::end_reading(int threads) const {
  if (exposed_bytes_ != 0) std::ignore = exposed_checksums_hold(threads);
}

CheckedPart WeightWatches::share_of(std::size_t index, std::uint64_t call) const {
  // Without the index, all small weights would have their turn in the same call.
  return {(first_turn_ + call + index) % kCallsPerRotation, kCallsPerRotation};
}

bool WeightWatches::tripwires_are_intact() const {
  // The tripwires themselves lie all over the heap, and out of the caches, so they are read only where one may have
  // moved.
  const std::uint64_t epoch = record::Tripwire::epoch_of_all();
  if (intact_at_ == epoch) return true;
  if (!std::ranges::all_of(watches_, &WeightWatch::is_untripped, &Placed::watch)) return false;
  intact_at_ = epoch;
  return true;
}

bool WeightWatches::exposed_checksums_hold(int threads) const {
  const auto share_holds = [&](CheckedPart share) {
    bool holds = true;
    for (const Placed& placed : watches_) {
      if (placed.watch.is_exposed() && !placed.watch.checksums_hold(share)) holds = false;
    }
    return holds;
  };
  int team = static_cast<int>(std::min<std::int64_t>(exposed_bytes_ / kBytesWorthAThread, 4096));
  if (threads > 0) team = std::min(team, threads);
  if (team > 1) team = at::in_parallel_region() ? 1 : std::min(team, at::get_num_threads());
  if (team <= 1) return share_holds({});

  bool holds = true;
#pragma omp parallel num_threads(team) reduction(&& : holds)
  holds =
      share_holds({static_cast<std::size_t>(omp_get_thread_num()), static_cast<std::size_t>(omp_get_num_threads())});
  return holds;
}

std::vector<const WeightWatch*> WeightWatches::find_reclaimed(std::span<const at::Tensor> captures,
                                                              std::uint64_t call) const {
  std::vector<const WeightWatch*> reclaimed;
  if (call % kCallsPerCount != 0) return reclaimed;
  std::vector<const WeightWatch*> lent;
  for (const Placed& placed : watches_) {
    if (placed.watch.is_exposed() && placed.watch.is_quiet()) lent.push_back(&placed.watch);
  }
  if (lent.empty()) return reclaimed;

  const auto reclaim = [&](const Census& census) {
    const Holders holders(captures, census);
    std::erase_if(lent, [&](const WeightWatch* watch) {
      if (!holders.are_all_known(*watch->allocation_)) return false;
      reclaimed.push_back(watch);
      return true;
    });
  };
  reclaim({});

  // A census waits until the checksums have cost about as much, and each further one waits twice as long.
  std::uint64_t lent_bytes = 0;
  for (const WeightWatch* watch : lent) lent_bytes += watch->bytes_.size();
  std::uint64_t due = next_census_;
  if (host_census() != nullptr && call >= due && call * lent_bytes >= kBytesWorthACensus &&
      next_census_.compare_exchange_strong(due, 2 * call)) {
    host_census()(reclaim);
  }
  return reclaimed;
}

void WeightWatches::count_exposed_bytes() const {
  std::int64_t bytes = 0;
  for (const Placed& placed : watches_) bytes += placed.watch.is_exposed() ? std::ssize(placed.watch.bytes_) : 0;
  if (exposed_bytes_ != bytes) exposed_bytes_ = bytes;
}

}  // namespace kiln::runtime
