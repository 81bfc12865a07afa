#include "runtime/record/tripwire.h"

#include <c10/core/impl/COW.h>

#include <unordered_map>
#include <utility>

#include "runtime/support/fork_safety.h"

namespace kiln::record {
namespace {

thread_local Tripwire::Listener* thread_listener = nullptr;
std::atomic<std::uint64_t> rearmings = 0;
std::atomic<void (*)(const c10::StorageImpl&)> told_of_all = nullptr;

}  // namespace

/// An address here is never reused, because each of its tripwires holds a weak reference.
struct Tripwire::Table : std::unordered_map<const c10::StorageImpl*, Shared> {};

Tripwire::Table& Tripwire::table() {
  // Never destroyed: a wrapper with static lifetime may outlive it otherwise.
  static auto* const instance = new Table;
  return *instance;
}

void Tripwire::trip(c10::StorageImpl* storage) {
  {
    const auto lock = support::brief_lock(&table());
    if (const auto found = table().find(storage); found != table().end()) {
      found->second.tripped_by = std::this_thread::get_id();
    }
  }
  if (const auto told = told_of_all.load()) told(*storage);
  if (thread_listener != nullptr) thread_listener->on_trip(*storage);
}

void Tripwire::set_hook(c10::StorageImpl& storage, Shared* shared) {
  if (storage.has_materializer()) return;
  if (shared != nullptr) {
    // The epoch moves first, so that no reader sees the new hook beside the old epoch.
    ++shared->epoch;
    ++rearmings;
    std::atomic_thread_fence(std::memory_order_release);
    const std::thread::id tripped_by = std::exchange(shared->tripped_by, {});
    if (tripped_by != std::thread::id() && tripped_by != std::this_thread::get_id()) {
      shared->raced_at = std::chrono::steady_clock::now();
    }
  }
  storage.set_materializer(trip);
}

void Tripwire::tell_of_all_trips(void (*told)(const c10::StorageImpl&)) { told_of_all = told; }

void Tripwire::arm(c10::StorageImpl& storage) {
  const auto lock = support::brief_lock(&table());
  const auto found = table().find(&storage);
  set_hook(storage, found == table().end() ? nullptr : &found->second);
}

void Tripwire::disarm(c10::StorageImpl& storage) {
  const auto lock = support::brief_lock(&table());
  if (!table().contains(&storage) && !is_copy_on_write(storage)) storage.clear_materializer();
}

bool Tripwire::is_copy_on_write(c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}

std::uint64_t Tripwire::epoch_of_all() {
  // As in `is_intact`, for the hooks that the caller has just read.
  std::atomic_thread_fence(std::memory_order_acquire);
  return rearmings;
}

void Tripwire::listen(Listener* listener) { thread_listener = listener; }

Tripwire::Tripwire(c10::StorageImpl& storage) : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)) {
  {
    const auto lock = support::brief_lock(&table());
    if (is_copy_on_write(storage)) return;
    shared_ = &table()[&storage];
    ++shared_->users;
  }
  rearm(storage);
}

Tripwire::~Tripwire() {
  if (shared_ == nullptr) return;
  const auto storage = storage_.lock();
  const auto lock = support::brief_lock(&table());
  if (--shared_->users > 0) return;
  table().erase(storage_._unsafe_get_target());
  if (storage && !is_copy_on_write(*storage)) storage->clear_materializer();
}

void Tripwire::rearm(c10::StorageImpl& storage) {
  if (shared_ == nullptr) return;
  const auto lock = support::brief_lock(&table());
  set_hook(storage, shared_);
  raced_at_ = shared_->raced_at;
  epoch_ = shared_->epoch;
}

}  // namespace kiln::record
