#include "runtime/plan/weight_watch.h"

#include <ATen/Parallel.h>

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "compiler/codegen/target.h"
#include "compiler/trace/checksum.h"
#include "compiler/trace/memory.h"
#include "runtime/plan/mappings.h"

namespace kiln::runtime {
namespace {

constexpr std::int64_t kBytesWorthAThread = 256 << 10;

/// Whether something other than a tensor may write to the memory: another process, or the array that it came from.
bool has_other_writers(c10::StorageImpl& storage) {
  if (trace::is_foreign(storage)) return !is_privately_mapped(storage);
  // `numpy()` pins the storages that it lends. Those from `torch.load` are pinned too, but have no allocator.
  return !storage.resizable() && storage.allocator() != nullptr;
}

}  // namespace

WeightWatch::WeightWatch(const at::Tensor& tensor, bool frozen)
    : allocation_(tensor.storage().unsafeGetStorageImpl()),
      data_(allocation_->data()),
      offset_(tensor.storage_offset()) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  tripwire_ = std::make_shared<const trace::Tripwire>(storage);
  if (!tripwire_->is_set() || (!frozen && has_other_writers(storage))) {
    vector_bytes_ = codegen::register_bytes(codegen::host_target());
    checksum_ = trace::checksum(trace::bytes_of(tensor), vector_bytes_);
  }
}

bool WeightWatch::is_in_place(const at::Tensor& tensor) const {
  return tensor.storage().unsafeGetStorageImpl() == allocation_ && allocation_->data() == data_ &&
         tensor.storage_offset() == offset_;
}

bool WeightWatch::shows_no_change(const at::Tensor& tensor) const {
  return is_in_place(tensor) && (vector_bytes_ != 0 || tripwire_->is_intact(*allocation_));
}

bool WeightWatch::unchanged(const at::Tensor& tensor) const {
  return shows_no_change(tensor) &&
         (vector_bytes_ == 0 || checksum_ == trace::checksum(trace::bytes_of(tensor), vector_bytes_));
}

bool WeightWatch::unchanged(const at::Tensor& tensor, const WeightWatch& current) const {
  if (vector_bytes_ == 0 || current.vector_bytes_ == 0) return unchanged(tensor);
  return shows_no_change(tensor) && checksum_ == current.checksum_;
}

void WeightWatches::add(std::size_t position, WeightWatch watch, const at::Tensor& tensor) {
  if (watch.vector_bytes_ != 0) checksummed_bytes_ += std::ssize(trace::bytes_of(tensor));
  watches_.push_back({position, std::move(watch)});
}

bool WeightWatches::unchanged(std::span<const at::Tensor> captures, int threads) const {
  return show_no_change(captures) && (checksummed_bytes_ == 0 || checksums_hold(captures, threads));
}

bool WeightWatches::show_no_change(std::span<const at::Tensor> captures) const {
  // The tripwires themselves lie all over the heap, and out of the caches, so they are read only where one may have
  // moved.
  for (const auto& [position, watch] : watches_) {
    if (!watch.is_in_place(captures[position])) return false;
    if (watch.vector_bytes_ == 0 && !watch.allocation_->has_materializer()) return false;
  }
  const std::uint64_t epoch = trace::Tripwire::epoch_of_all();
  const std::atomic_ref intact_at(intact_at_);
  if (intact_at == epoch) return true;
  const auto shows_no_change = [&](const Placed& one) { return one.watch.shows_no_change(captures[one.position]); };
  if (!std::ranges::all_of(watches_, shows_no_change)) return false;
  intact_at = epoch;
  return true;
}

bool WeightWatches::checksums_hold(std::span<const at::Tensor> captures, int threads) const {
  // The parts add up to 0 where nothing has changed. Each weight's factor shows two that have changed places.
  const auto difference_in = [&](trace::ChecksumPart part) {
    std::uint64_t difference = 0;
    for (const auto& [position, watch] : watches_) {
      if (watch.vector_bytes_ == 0) continue;
      const std::uint64_t now = trace::checksum(trace::bytes_of(captures[position]), watch.vector_bytes_, part);
      difference += (now - (part.index == 0 ? watch.checksum_ : 0)) * (2 * position + 1);
    }
    return difference;
  };
  int team = static_cast<int>(std::min<std::int64_t>(checksummed_bytes_ / kBytesWorthAThread, 4096));
  if (threads > 0) team = std::min(team, threads);
  if (team > 1) team = at::in_parallel_region() ? 1 : std::min(team, at::get_num_threads());
  if (team <= 1) return difference_in({}) == 0;

  std::uint64_t difference = 0;
#pragma omp parallel num_threads(team) reduction(+ : difference)
  difference +=
      difference_in({static_cast<std::size_t>(omp_get_thread_num()), static_cast<std::size_t>(omp_get_num_threads())});
  return difference == 0;
}

}  // namespace kiln::runtime
