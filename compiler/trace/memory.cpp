#include "compiler/trace/memory.h"

#include <c10/core/CPUAllocator.h>

#include <array>
#include <cstring>
#include <functional>

namespace kiln::trace {
namespace {

std::uint64_t mix(std::uint64_t state, std::uint64_t word) {
  // Folding the full product carries a change in any bit, the sign of a float included, into all of them.
  const __uint128_t product = static_cast<__uint128_t>(state ^ word) * 0x9E3779B97F4A7C15U;
  return (static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U)) + 1;
}

}  // namespace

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

std::uint64_t checksum(std::span<const std::byte> bytes) {
  using Block = std::array<std::uint64_t, 8>;
  Block lanes{1, 2, 3, 4, 5, 6, 7, 8};
  const auto absorb = [&](const std::byte* data, std::size_t size) {
    Block words{};
    std::memcpy(words.data(), data, size);
#pragma GCC unroll 8
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = mix(lanes[lane], words[lane]);
  };
  std::size_t done = 0;
  for (; done + sizeof(Block) <= bytes.size(); done += sizeof(Block)) absorb(bytes.data() + done, sizeof(Block));
  if (done < bytes.size()) absorb(bytes.data() + done, bytes.size() - done);

  std::uint64_t sum = bytes.size();
  for (const std::uint64_t lane : lanes) sum = mix(sum, lane);
  return sum;
}

bool is_foreign(const c10::StorageImpl& storage) {
  // Only the deleter tells: a storage that was moved to shared memory keeps its allocator and stays resizable.
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  return storage.data() != nullptr && deleter != c10::GetCPUAllocator()->raw_deleter() &&
         deleter != c10::GetDefaultCPUAllocator()->raw_deleter();
}

}  // namespace kiln::trace
