#include "runtime/plan/tensors.h"

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "runtime/support/memory.h"

namespace kiln::runtime {

c10::Storage allocate_storage(std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), c10::SymInt(bytes), c10::GetCPUAllocator(), /*resizable=*/true};
}

c10::Storage borrow_storage(void* data, std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes), c10::DataPtr(data, c10::kCPU)};
}

at::Tensor tensor_in(c10::Storage storage, const ir::ObservedValue& value, std::int64_t first) {
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                               c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(value.dtype)));
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(value.layout.sizes, value.layout.strides, first + value.layout.offset);
  if (value.conjugated) impl._set_conj(true);
  if (value.negated) impl._set_neg(true);
  if (value.is_number) impl.set_wrapped_number(true);
  return tensor;
}

at::Tensor copy_of(const at::Tensor& tensor) {
  const std::span<const std::byte> bytes = support::bytes_of(tensor);
  c10::Storage storage = allocate_storage(std::ssize(bytes));
  std::ranges::copy(bytes, static_cast<std::byte*>(storage.mutable_data()));
  return tensor_in(std::move(storage),
                   {static_cast<ir::DType>(tensor.scalar_type()), {tensor.sizes().vec(), tensor.strides().vec()}});
}

bool lies_as(const at::Tensor& tensor, const ir::Layout& layout) {
  if (tensor.sizes() != layout.sizes) return false;
  for (std::size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.sizes[d] != 1 && tensor.strides()[d] != layout.strides[d]) return false;
  }
  return true;
}

}  // namespace kiln::runtime
