#pragma once

#include <c10/core/Storage.h>

#include <array>
#include <atomic>

namespace kiln::runtime {

/// Scratch memory that is kept between calls: one arena for each call that runs at the same time. It gives back one
/// that is very large, or that calls have stopped needing. Takes no lock.
class ArenaPool {
 public:
  /// An arena, which goes back to its pool at the end of the scope.
  class Lease {
   public:
    Lease(ArenaPool& pool, std::int64_t bytes);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    [[nodiscard]] char* data() const;

   private:
    ArenaPool& pool_;
    c10::intrusive_ptr<c10::StorageImpl> arena_;
    std::size_t slot_ = 0;
  };

  ArenaPool() = default;
  ~ArenaPool();
  ArenaPool(const ArenaPool&) = delete;
  ArenaPool& operator=(const ArenaPool&) = delete;

 private:
  struct alignas(64) Slot {
    /// Notes a call that needs `bytes`, and tells whether many in a row have needed far less than is held.
    bool is_wasted_on(const c10::StorageImpl& held, std::int64_t bytes);

    std::atomic<c10::StorageImpl*> arena = nullptr;
    std::atomic<int> small_calls = 0;
  };
  std::array<Slot, 64> slots_;
};

}  // namespace kiln::runtime
