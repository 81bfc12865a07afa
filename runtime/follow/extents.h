#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <vector>

#include "compiler/ir/recording.h"

namespace kiln::follow {

/// All that differs between two runs of the same segment at other sizes. Each op appends its share, so a number has the
/// same position in every run.
struct Extents {
  /// The values' sizes, and the ops' arguments that may be sizes.
  ir::Shape integers;
  /// Each value's strides, and then its offset.
  ir::Shape strides;

  void add(c10::IntArrayRef sizes, c10::IntArrayRef its_strides, std::int64_t offset) {
    integers.insert(integers.end(), sizes.begin(), sizes.end());
    strides.insert(strides.end(), its_strides.begin(), its_strides.end());
    strides.push_back(offset);
  }
  bool operator==(const Extents&) const = default;
};

/// What all runs of a segment have in common about one of its values.
struct KnownValue {
  ir::DType dtype = ir::DType::Float32;
  ir::StorageId storage = 0;
  bool is_number = false;
  std::size_t rank = 0;
  /// Its positions among the extents.
  std::size_t first_size = 0;
  std::size_t first_stride = 0;

  [[nodiscard]] c10::IntArrayRef sizes_in(const Extents& run) const { return {run.integers.data() + first_size, rank}; }
  [[nodiscard]] c10::IntArrayRef strides_in(const Extents& run) const {
    return {run.strides.data() + first_stride, rank};
  }
  [[nodiscard]] std::int64_t offset_in(const Extents& run) const {
    return is_number ? 0 : run.strides[first_stride + rank];
  }
  [[nodiscard]] ir::ObservedValue observed_in(const Extents& run) const {
    return {.dtype = dtype,
            .layout = {sizes_in(run).vec(), strides_in(run).vec(), offset_in(run)},
            .storage = storage,
            .is_number = is_number};
  }
};

}  // namespace kiln::follow
