#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "compiler/trace/tripwire.h"

namespace kiln::runtime {

/// Tells whether a tensor still holds the values that it held when the watch began, so that what was packed or folded
/// from it is still right. Begin the watch before reading the values. It does not keep the tensor's memory alive.
class WeightWatch {
 public:
  /// With `frozen`, memory that cannot be watched is trusted. Otherwise it is checksummed by every `unchanged`.
  WeightWatch(const at::Tensor& tensor, bool frozen);

  /// False where `tensor` lies in other memory than the watched one, or may have been written since. Many threads may
  /// ask at once; it takes no lock and, for memory that can be watched, a few nanoseconds.
  [[nodiscard]] bool unchanged(const at::Tensor& tensor) const;

  /// The same answer without reading the memory again, given a watch on `tensor` that has just held.
  [[nodiscard]] bool unchanged(const at::Tensor& tensor, const WeightWatch& current) const;

 private:
  friend class WeightWatches;

  [[nodiscard]] bool is_in_place(const at::Tensor& tensor) const;
  /// All that `unchanged` asks but for the checksum.
  [[nodiscard]] bool shows_no_change(const at::Tensor& tensor) const;

  const c10::StorageImpl* allocation_;
  const void* data_;
  std::int64_t offset_;
  std::shared_ptr<const trace::Tripwire> tripwire_;
  /// The width that the checksum is computed with, or 0 where there is none.
  std::int64_t vector_bytes_ = 0;
  std::uint64_t checksum_ = 0;
};

/// The watches on some of a call's captures, which are asked together.
class WeightWatches {
 public:
  /// At most one for each position.
  void add(std::size_t position, WeightWatch watch, const at::Tensor& tensor);

  [[nodiscard]] const WeightWatch& operator[](std::size_t index) const { return watches_[index].watch; }

  /// Whether each is unchanged. Checksums that are worth it are shared among `threads`, which is as in `Options`.
  [[nodiscard]] bool unchanged(std::span<const at::Tensor> captures, int threads) const;

 private:
  struct Placed {
    std::size_t position;
    WeightWatch watch;
  };

  [[nodiscard]] bool show_no_change(std::span<const at::Tensor> captures) const;
  [[nodiscard]] bool checksums_hold(std::span<const at::Tensor> captures, int threads) const;

  std::vector<Placed> watches_;
  std::int64_t checksummed_bytes_ = 0;
  /// `Tripwire::epoch_of_all` when each tripwire was last found intact. Accessed atomically.
  mutable std::uint64_t intact_at_ = 0;
};

}  // namespace kiln::runtime
