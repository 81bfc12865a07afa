#include "runtime/record/generator_watch.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>
#include <utility>

namespace kiln::record {
namespace {

at::CPUGeneratorImpl& default_generator() { return *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>(); }

/// Guarded by the generator's mutex.
int open_generator_watches = 0;

/// A freshly seeded Mersenne twister ignores `next_`, which seeding sets to 0. Marking it with 1 changes no draw, and
/// shows a model that seeds it again with the very same seed.
void change_mark(std::uint32_t from, std::uint32_t to) {
  at::mt19937 engine = default_generator().engine();
  at::mt19937_data_pod data = engine.data();
  if (data.left_ != 1 || data.next_ != from) return;
  data.next_ = to;
  engine.set_data(data);
  default_generator().set_engine(engine);
}

}  // namespace

GeneratorWatch::GeneratorWatch() {
  {
    const std::lock_guard lock(default_generator().mutex_);
    ++open_generator_watches;
    change_mark(0, 1);
  }
  last_ = position_now();
}

GeneratorWatch::~GeneratorWatch() {
  const std::lock_guard lock(default_generator().mutex_);
  if (--open_generator_watches == 0) change_mark(1, 0);
}

GeneratorWatch::Position GeneratorWatch::position_now() {
  const std::lock_guard lock(default_generator().mutex_);
  const at::mt19937_data_pod data = default_generator().engine().data();
  return {data.seed_, data.state_[1], data.next_};
}

bool GeneratorWatch::was_reset() {
  const std::uint64_t seed = last_.seed;
  return moved() && (last_.seed != seed || last_.next == 0 || earlier_.contains(last_));
}

bool GeneratorWatch::moved() {
  const Position now = position_now();
  if (now == last_) return false;
  earlier_.insert(std::exchange(last_, now));
  return true;
}

}  // namespace kiln::record
