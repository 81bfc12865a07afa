#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <memory>
#include <span>

#include "runtime/plan/fingerprint.h"
#include "runtime/plan/holders.h"
#include "runtime/plan/mappings.h"
#include "runtime/plan/tensors.h"

namespace kiln::runtime {

/// Tells whether a tensor still holds the values that it held when the watch began, so that what was packed or folded
/// from it is still right. Begin the watch before reading the values. It does not keep the tensor's memory alive.
///
/// An op trips a tripwire before it writes and moves the version after. Memory that can change without either is
/// *exposed*, and is checksummed in full: foreign memory for good, and other memory while it may be lent or another
/// thread may still be writing. Copies of a watch share that state.
class WeightWatch {
 public:
  /// With `frozen`, only writes through a tensor are seen, and nothing is checksummed. `was_overwritten` says that the
  /// memory has just changed in some other way, which may still be going on.
  WeightWatch(const at::Tensor& tensor, bool frozen, bool was_overwritten = false);

  /// False where `tensor` lies in other memory than the watched one, or may have been written since. Many threads may
  /// ask at once. Of memory that is not exposed it checks a sample, and the `rotating` share.
  [[nodiscard]] bool unchanged(const at::Tensor& tensor, CheckedPart rotating = {}) const;

  /// The same answer without reading the memory again, given a watch on `tensor` that has just held.
  [[nodiscard]] bool unchanged(const at::Tensor& tensor, const WeightWatch& current) const;

  [[nodiscard]] bool is_exposed() const;

 private:
  friend class WeightWatches;
  struct Shared;

  /// Whether the tensor is where it was, and has the version that it had. Only then may `bytes_` be read.
  [[nodiscard]] bool is_in_place(const at::Tensor& tensor) const {
    return tensor.storage().unsafeGetStorageImpl() == allocation_ && allocation_->data() == data_ &&
           tensor.storage_offset() == offset_ && version_of(tensor) == version_;
  }
  [[nodiscard]] bool is_untripped() const;
  [[nodiscard]] const MappedFile* file() const;
  /// A mismatch is final, even if the old values come back: the new ones may have been packed meanwhile.
  [[nodiscard]] bool checksums_hold(CheckedPart share) const;
  [[nodiscard]] bool has_failed() const;
  /// Whether only its other holders can be keeping the memory exposed.
  [[nodiscard]] bool is_quiet() const;
  /// Ends the exposure. All holders were known, and then the checksums held.
  void trust() const;

  // Every call reads these, and so they are not behind the pointer.
  const c10::StorageImpl* allocation_;
  const void* data_;
  std::int64_t offset_;
  std::uint32_t version_;
  bool has_tripwire_ = false;
  /// Empty where nothing is checksummed.
  std::span<const std::byte> bytes_;
  Sample sample_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace kiln::runtime
