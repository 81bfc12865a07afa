#include "runtime/plan/arena_pool.h"

#include <utility>

#include "runtime/plan/huge_pages.h"

namespace kiln::runtime {
namespace {

using ArenaPtr = c10::intrusive_ptr<c10::StorageImpl>;

/// A call that needs more takes so long that it loses little by getting new pages each time, as eager does.
constexpr std::size_t kMostKeptBytes = 256 << 20;
constexpr std::size_t kLeastWastedBytes = 16 << 20;
constexpr int kSmallCallsToShrink = 16;

/// A thread looks first where it last left an arena, which is then still in its own cache.
thread_local std::size_t last_slot = 0;

}  // namespace

bool ArenaPool::Slot::is_wasted_on(const c10::StorageImpl& held, std::int64_t bytes) {
  if (held.nbytes() < kLeastWastedBytes) return false;
  const int in_a_row = std::cmp_greater(held.nbytes(), 4 * bytes) ? small_calls + 1 : 0;
  small_calls = in_a_row % kSmallCallsToShrink;
  return in_a_row == kSmallCallsToShrink;
}

ArenaPool::Lease::Lease(ArenaPool& pool, std::int64_t bytes) : pool_(pool), slot_(last_slot) {
  if (bytes == 0) return;
  for (std::size_t i = 0; i < pool.slots_.size() && !arena_; ++i) {
    slot_ = (last_slot + i) % pool.slots_.size();
    std::atomic<c10::StorageImpl*>& held = pool.slots_[slot_].arena;
    if (held.load(std::memory_order_relaxed) != nullptr) arena_ = ArenaPtr::reclaim(held.exchange(nullptr));
  }
  if (arena_ && std::cmp_greater_equal(arena_->nbytes(), bytes) && !pool.slots_[slot_].is_wasted_on(*arena_, bytes))
    return;
  arena_.reset();
  arena_ = ArenaPtr::reclaim(allocate_resident_storage(bytes).unsafeReleaseStorageImpl());
}

ArenaPool::Lease::~Lease() {
  if (arena_ && arena_->nbytes() > kMostKeptBytes) return;
  for (std::size_t i = 0; i < pool_.slots_.size() && arena_; ++i) {
    last_slot = (slot_ + i) % pool_.slots_.size();
    c10::StorageImpl* empty = nullptr;
    if (pool_.slots_[last_slot].arena.compare_exchange_strong(empty, arena_.get())) std::ignore = arena_.release();
  }
}

char* ArenaPool::Lease::data() const { return arena_ ? static_cast<char*>(arena_->mutable_data()) : nullptr; }

ArenaPool::~ArenaPool() {
  for (Slot& slot : slots_) ArenaPtr::reclaim(slot.arena.load());
}

}  // namespace kiln::runtime
