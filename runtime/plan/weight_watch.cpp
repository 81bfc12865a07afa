#include "runtime/plan/weight_watch.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "runtime/record/tripwire.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

using WatchClock = std::chrono::steady_clock;

/// Some writers, such as fused optimizers and the system's `write`, leave no sign that they have finished. One is taken
/// to have once the values have stood still for this long. The sample and the rotation remain for one that stalled.
constexpr std::chrono::seconds kLongestPauseInAWrite{1};
/// A file that is merely new is far more often complete, so it is only watched until its time stamp can tell.
constexpr std::chrono::milliseconds kWaitForNewFile{50};

}  // namespace

struct WeightWatch::Shared {
  explicit Shared(c10::StorageImpl& storage) : tripwire(storage) {}

  record::Tripwire tripwire;
  std::shared_ptr<const MappedFile> file;
  BlockChecksums checksums;
  /// The memory is exposed at least until then.
  WatchClock::time_point quiet_at;
  std::atomic<bool> is_exposed = false;
  std::atomic<bool> has_failed = false;
};

WeightWatch::WeightWatch(const at::Tensor& tensor, bool frozen, bool was_overwritten)
    : allocation_(tensor.storage().unsafeGetStorageImpl()),
      data_(allocation_->data()),
      offset_(tensor.storage_offset()),
      version_(version_of(tensor)) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  // The tripwire comes first: whoever takes a pointer after the holders are counted trips it.
  shared_ = std::make_shared<Shared>(storage);
  has_tripwire_ = shared_->tripwire.is_set();
  if (frozen && has_tripwire_) return;

  shared_->file = MappedFile::under(storage);
  const WatchClock::time_point now = WatchClock::now();
  if (!has_tripwire_ || (support::is_foreign(storage) && !shared_->file)) {
    shared_->quiet_at = WatchClock::time_point::max();
  } else {
    shared_->quiet_at = (was_overwritten ? now : shared_->tripwire.last_raced_at()) + kLongestPauseInAWrite;
    if (shared_->file && shared_->file->is_fresh()) {
      shared_->quiet_at = std::max(shared_->quiet_at, now + kWaitForNewFile);
    }
  }
  shared_->is_exposed = now < shared_->quiet_at || !Holders({&tensor, 1}).are_all_known(storage);

  bytes_ = support::bytes_of(tensor);
  if (shared_->file) shared_->file->require_in_file(bytes_);
  sample_ = Sample(bytes_);
  shared_->checksums = BlockChecksums(bytes_);
}

bool WeightWatch::unchanged(const at::Tensor& tensor, CheckedPart rotating) const {
  if (!is_in_place(tensor) || !is_untripped()) return false;
  if ((file() != nullptr && !file()->is_unchanged()) || !sample_.holds()) shared_->has_failed = true;
  return !has_failed() && checksums_hold(is_exposed() ? CheckedPart() : rotating);
}

bool WeightWatch::unchanged(const at::Tensor& tensor, const WeightWatch& current) const {
  return is_in_place(tensor) && is_untripped() && !has_failed() &&
         (shared_ == current.shared_ || shared_->checksums == current.shared_->checksums);
}

bool WeightWatch::is_exposed() const { return shared_->is_exposed; }

bool WeightWatch::is_untripped() const { return !has_tripwire_ || shared_->tripwire.is_intact(*allocation_); }

const MappedFile* WeightWatch::file() const { return shared_->file.get(); }

bool WeightWatch::checksums_hold(CheckedPart share) const {
  if (!shared_->checksums.hold(bytes_, share)) shared_->has_failed = true;
  return !has_failed();
}

bool WeightWatch::has_failed() const { return shared_->has_failed; }

bool WeightWatch::is_quiet() const { return shared_->quiet_at <= WatchClock::now(); }

void WeightWatch::trust() const { shared_->is_exposed = false; }

}  // namespace kiln::runtime
