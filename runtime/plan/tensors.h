#pragma once

#include <ATen/core/TensorBody.h>

#include "compiler/ir/recording.h"

namespace kiln::runtime {

/// New memory from LibTorch's allocator.
c10::Storage allocate_storage(std::int64_t bytes);
/// A storage over memory that it does not own.
c10::Storage borrow_storage(void* data, std::int64_t bytes);

/// The tensor that `value` describes, in a storage whose part for it starts at element `first`.
at::Tensor tensor_in(c10::Storage storage, const ir::ObservedValue& value, std::int64_t first = 0);

/// With the same strides, and without an op.
at::Tensor copy_of(const at::Tensor& tensor);

/// Whether the tensor has the layout's sizes and strides. The stride of a dimension of size 1 does not count.
bool lies_as(const at::Tensor& tensor, const ir::Layout& layout);

/// How often autograd has seen the tensor written; 0 for one made in inference mode, which keeps no count.
inline std::uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

}  // namespace kiln::runtime
