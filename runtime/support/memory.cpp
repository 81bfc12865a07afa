#include "runtime/support/memory.h"

#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>

#include "serialize/io/mapped_storage.h"

namespace kiln::support {

std::span<const std::byte> bytes_of(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return {};
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  std::int64_t elements = 1;
  for (std::size_t d = 0; d < sizes.size(); ++d) elements += (sizes[d] - 1) * strides[d];
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), elements * tensor.itemsize()};
}

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return !a.empty() && !b.empty() && before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

void prefetch_attachments(const at::TensorBase& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const char* storage = reinterpret_cast<const char*>(impl.unsafe_storage().unsafeGetStorageImpl());
  if (storage != nullptr) {
    __builtin_prefetch(storage);
    __builtin_prefetch(storage + sizeof(c10::StorageImpl) - 1);
  }
  if (const auto* autograd = static_cast<const torch::autograd::AutogradMeta*>(impl.autograd_meta())) {
    __builtin_prefetch(&autograd->fw_grad_);
  }
}

bool is_foreign(const c10::StorageImpl& storage) {
  // Only the deleter tells: a storage that was moved to shared memory keeps its allocator and stays resizable.
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  return storage.data() != nullptr && deleter != c10::GetCPUAllocator()->raw_deleter() &&
         deleter != c10::GetDefaultCPUAllocator()->raw_deleter() && !serialize::lies_in_snapshot(storage);
}

bool is_borrowed(const c10::StorageImpl& storage) {
  // The deleter that calls an owner's own has no name outside LibTorch.
  static const c10::DeleterFnPtr owners_deleter =
      c10::InefficientStdFunctionContext::makeDataPtr(nullptr, [](void* /*data*/) {}, c10::kCPU).get_deleter();
  return storage.data_ptr().get_context() == nullptr || storage.data_ptr().get_deleter() == owners_deleter;
}

}  // namespace kiln::support
