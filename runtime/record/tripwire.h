#pragma once

#include <c10/core/StorageImpl.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace kiln::record {

/// Notices when a storage hands out a mutable pointer, as it does for every write, even one through `.data` or
/// `numpy()`, which moves no version counter.
///
/// It rests on LibTorch's materializer, a hook that fires once and of which a storage has only one. So all tripwires on
/// a storage share it, with one epoch that moves whenever the hook is set anew. It does not keep the memory alive.
class Tripwire {
 public:
  /// Told of each trip that its own thread causes, before the pointer is handed out.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_trip(const c10::StorageImpl& storage) = 0;
  };

  /// Sets the thread's one listener, or none.
  static void listen(Listener* listener);

  /// Sets the one function that is told of every thread's trips, before the pointer is handed out.
  static void tell_of_all_trips(void (*told)(const c10::StorageImpl&));
  /// Makes a storage trip once more, for a listener that keeps no `Tripwire` on it. It must not be copy-on-write.
  static void arm(c10::StorageImpl& storage);
  /// Undoes `arm`, unless a `Tripwire` shares the hook.
  static void disarm(c10::StorageImpl& storage);
  static bool is_copy_on_write(c10::StorageImpl& storage);

  explicit Tripwire(c10::StorageImpl& storage);
  ~Tripwire();
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;

  /// Forgets earlier trips. `storage` is the constructor's.
  void rearm(c10::StorageImpl& storage);

  /// False on a copy-on-write storage, which needs the hook for itself. Such a tripwire is never intact.
  [[nodiscard]] bool is_set() const { return shared_ != nullptr; }

  /// Whether `storage` is the constructor's and has not tripped. It takes no lock.
  [[nodiscard]] bool is_intact(const c10::StorageImpl& storage) const {
    if (shared_ == nullptr || &storage != storage_._unsafe_get_target() || !storage.has_materializer()) return false;
    // The hook is no atomic, and Arm could otherwise read it after the epoch.
    std::atomic_thread_fence(std::memory_order_acquire);
    return shared_->epoch == epoch_;
  }

  /// When the hook was last set anew after a trip by another thread, which may then have been in the middle of its
  /// write.
  [[nodiscard]] std::chrono::steady_clock::time_point last_raced_at() const { return raced_at_; }

  /// Moves whenever any tripwire's epoch does. While it stays, one that was intact is so as long as its storage has a
  /// hook.
  static std::uint64_t epoch_of_all();

 private:
  struct Shared {
    std::atomic<std::uint64_t> epoch = 0;
    std::int64_t users = 0;
    std::thread::id tripped_by;
    std::chrono::steady_clock::time_point raced_at = std::chrono::steady_clock::time_point::min();
  };
  struct Table;
  static Table& table();
  static void trip(c10::StorageImpl* storage);
  /// Under the table's lock. `shared` is null where the storage has no tripwire.
  static void set_hook(c10::StorageImpl& storage, Shared* shared);

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  Shared* shared_ = nullptr;
  std::uint64_t epoch_ = 0;
  std::chrono::steady_clock::time_point raced_at_;
};

}  // namespace kiln::record
