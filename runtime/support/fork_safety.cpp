#include "runtime/support/fork_safety.h"

#include <ATen/Parallel.h>
#include <omp.h>
#include <pthread.h>

#include <array>
#include <cstdint>
#include <utility>

#include "platform/system.h"

namespace kiln::support {
namespace {

struct alignas(64) Stripe {
  std::mutex mutex;
};

std::array<Stripe, 31> stripes;
std::shared_mutex fork_gate;
bool forked = false;
/// Each thread has its own pool, and a child has only the thread that forked.
thread_local bool has_parents_pool = false;

void lock_stripes() {
  for (Stripe& stripe : stripes) stripe.mutex.lock();
}

void unlock_stripes() {
  for (Stripe& stripe : stripes) stripe.mutex.unlock();
}

[[maybe_unused]] const int stripe_handlers = pthread_atfork(lock_stripes, unlock_stripes, [] {
  unlock_stripes();
  forked = true;
  has_parents_pool = true;
});

/// `fork` runs the newest handler first. It must wait at the gate before it takes any lock that the work behind the
/// gate needs, and LLVM's OpenMP adds a handler with such a lock when it starts.
void close_gate_before_fork() {
  omp_get_max_threads();
  // A reader-writer lock remembers its writer's thread id, which the child does not have.
  pthread_atfork([] { fork_gate.lock(); }, [] { fork_gate.unlock(); }, [] { std::construct_at(&fork_gate); });
}

}  // namespace

std::unique_lock<std::mutex> brief_lock(const void* owner) {
  return std::unique_lock(stripes[reinterpret_cast<std::uintptr_t>(owner) % stripes.size()].mutex);
}

std::shared_lock<std::shared_mutex> delay_fork() {
  static std::once_flag has_handlers;
  std::call_once(has_handlers, close_gate_before_fork);
  return std::shared_lock(fork_gate);
}

bool in_forked_child() { return forked; }

void leave_parents_pool() {
  if (forked && std::exchange(has_parents_pool, false)) at::set_num_threads(1);
}

bool came_from_any_fork() { return forked || platform::was_forked(); }

}  // namespace kiln::support
