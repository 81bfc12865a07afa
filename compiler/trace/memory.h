#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace kiln::trace {

/// The bytes from a tensor's first element to its last. Asking trips no `Tripwire`.
std::span<const std::byte> bytes_of(const at::TensorBase& tensor);

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b);

/// A quick hash for noticing changes. It resists no adversary.
std::uint64_t checksum(std::span<const std::byte> bytes);

/// Whether the memory came from elsewhere than LibTorch's allocator: `from_blob`, NumPy, a mapped file, shared memory.
bool is_foreign(const c10::StorageImpl& storage);

}  // namespace kiln::trace
