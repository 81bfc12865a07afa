#pragma once

#include <ATen/core/TensorBody.h>

#include "compiler/ir/recording.h"

namespace kiln::runtime {

/// New memory from LibTorch's allocator.
c10::Storage allocate_storage(std::int64_t bytes);
/// The same, for memory that is kept and read in full again and again: a large one asks for huge pages.
c10::Storage allocate_resident_storage(std::int64_t bytes);
/// A storage over memory that it does not own.
c10::Storage borrow_storage(void* data, std::int64_t bytes);

/// The tensor that `value` describes, in a storage whose part for it starts at element `first`.
at::Tensor tensor_in(c10::Storage storage, const ir::ObservedValue& value, std::int64_t first = 0);

}  // namespace kiln::runtime
