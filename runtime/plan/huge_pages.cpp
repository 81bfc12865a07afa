#include "runtime/plan/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "compiler/ir/layout.h"
#include "compiler/ir/target.h"
#include "platform/system.h"
#include "runtime/plan/tensors.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

constexpr std::int64_t kHugePage = 2 << 20;
constexpr std::int64_t kSlabBytes = 256 << 20;
/// A small model would otherwise take a whole huge page, and lose more to clearing it than it ever gains.
constexpr std::int64_t kSmallestPiece = 128 << 10;

/// Addresses that are handed out once, in order. Only the pieces that are in use have memory.
struct Slab {
  char* next = nullptr;
  std::int64_t left = 0;
};

struct Piece {
  void* data = nullptr;
  std::int64_t bytes = 0;
};

Slab map_slab(std::int64_t bytes) {
  auto room = static_cast<std::size_t>(bytes + kHugePage);
  void* const mapped = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return {};
  void* first = mapped;
  std::align(kHugePage, bytes, first, room);
  if (first != mapped) munmap(mapped, static_cast<char*>(first) - static_cast<char*>(mapped));
  platform::prefer_huge_pages(first, room);
  return {static_cast<char*>(first), static_cast<std::int64_t>(room)};
}

void* take(std::int64_t bytes) {
  static Slab slab;
  const auto lock = support::brief_lock(&slab);
  if (slab.left < bytes) {
    if (slab.left != 0) munmap(slab.next, slab.left);
    slab = map_slab(std::max(bytes, kSlabBytes));
    if (slab.next == nullptr) return nullptr;
  }
  slab.left -= bytes;
  return std::exchange(slab.next, slab.next + bytes);
}

void give_back(void* context) {
  const std::unique_ptr<Piece> piece(static_cast<Piece*>(context));
  munmap(piece->data, piece->bytes);
}

}  // namespace

c10::Storage allocate_resident_storage(std::int64_t bytes) {
  const std::int64_t whole_pages = ir::round_up(bytes, static_cast<std::int64_t>(getpagesize()));
  void* data = bytes >= kSmallestPiece ? take(whole_pages) : nullptr;
  if (data == nullptr) return allocate_storage(bytes);
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          c10::DataPtr(data, new Piece{data, whole_pages}, give_back, c10::kCPU)};
}

}  // namespace kiln::runtime
