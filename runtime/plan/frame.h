#pragma once

#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>

namespace kiln::runtime {

/// One call's buffers, by `lower::BufferId`.
struct Frame {
  c10::SmallVector<char*, 32> data;
  /// The owners of the buffers that the call allocated, by their slots.
  c10::SmallVector<c10::Storage, 4> owners;
  /// `data` has thread 0's local buffers, which begin at `locals`. Those of up to `local_threads` threads follow.
  char* locals = nullptr;
  std::int64_t local_bytes = 0;
  int local_threads = 0;
};

}  // namespace kiln::runtime
