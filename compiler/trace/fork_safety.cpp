#include "compiler/trace/fork_safety.h"

#include <pthread.h>

#include <array>
#include <cstdint>
#include <memory>

namespace kiln::trace {
namespace {

struct alignas(64) Stripe {
  std::mutex mutex;
};

std::array<Stripe, 31> stripes;
std::shared_mutex fork_gate;
bool forked = false;

void before_fork() {
  fork_gate.lock();
  for (Stripe& stripe : stripes) stripe.mutex.lock();
}

void after_fork_in_parent() {
  for (Stripe& stripe : stripes) stripe.mutex.unlock();
  fork_gate.unlock();
}

void after_fork_in_child() {
  for (Stripe& stripe : stripes) stripe.mutex.unlock();
  // A reader-writer lock remembers its writer's thread id, which the child does not have.
  std::construct_at(&fork_gate);
  forked = true;
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

std::unique_lock<std::mutex> brief_lock(const void* owner) {
  return std::unique_lock(stripes[reinterpret_cast<std::uintptr_t>(owner) % stripes.size()].mutex);
}

std::shared_lock<std::shared_mutex> delay_fork() { return std::shared_lock(fork_gate); }

bool in_forked_child() { return forked; }

}  // namespace kiln::trace
