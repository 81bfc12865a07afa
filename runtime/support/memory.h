#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>
#include <span>

namespace kiln::support {

/// These ask a tensor about its memory without making a deferred one compute its elements.
inline const c10::Storage& storage_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}
inline c10::StorageImpl* allocation_of(const at::TensorBase& tensor) {
  return storage_of(tensor).unsafeGetStorageImpl();
}

/// The bytes from a tensor's first element to its last. Asking trips no `Tripwire`.
std::span<const std::byte> bytes_of(const at::TensorBase& tensor);

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b);

/// Starts to fetch what describes a tensor. A model's kernels push that out of the caches between two calls, and checks
/// of hundreds of weights would otherwise wait for each line in turn.
inline void prefetch_metadata(const at::TensorBase& tensor) {
  const char* first = reinterpret_cast<const char*>(tensor.unsafeGetTensorImpl());
  for (std::size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) __builtin_prefetch(first + at);
  __builtin_prefetch(first + sizeof(c10::TensorImpl) - 1);
}

/// Starts to fetch what that points at: the storage's own description, and autograd's.
void prefetch_attachments(const at::TensorBase& tensor);

/// Whether the memory came from elsewhere than LibTorch's allocator: `from_blob`, NumPy, a mapped file, shared memory.
bool is_foreign(const c10::StorageImpl& storage);

/// Whether it came through `from_blob`, as NumPy's and DLPack's does too. Its owner then still has a pointer to it.
bool is_borrowed(const c10::StorageImpl& storage);

}  // namespace kiln::support
