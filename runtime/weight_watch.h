#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>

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

 private:
  struct Snapshot;
  std::shared_ptr<const Snapshot> snapshot_;
};

}  // namespace kiln::runtime
