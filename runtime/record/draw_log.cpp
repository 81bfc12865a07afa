#include "runtime/record/draw_log.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/function_schema.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <utility>

#include "runtime/record/interception.h"

namespace kiln::record {
namespace {

using GeneratorState = DrawLog::GeneratorState;

thread_local DrawLog* innermost_log = nullptr;
/// The copy that an op of this thread is drawing from.
thread_local const at::Generator* lent_generator = nullptr;

at::CPUGeneratorImpl& impl_of(const at::Generator& generator) { return *generator.get<at::CPUGeneratorImpl>(); }

GeneratorState state_of(const at::Generator& generator) {
  at::CPUGeneratorImpl& impl = impl_of(generator);
  return {impl.engine().data(), impl.next_float_normal_sample(), impl.next_double_normal_sample()};
}

void set_state(const at::Generator& generator, const GeneratorState& state) {
  at::CPUGeneratorImpl& impl = impl_of(generator);
  at::mt19937 engine = impl.engine();
  engine.set_data(state.engine);
  impl.set_engine(engine);
  impl.set_next_float_normal_sample(state.spare_float);
  impl.set_next_double_normal_sample(state.spare_double);
}

bool is_same_state(const GeneratorState& a, const GeneratorState& b) {
  return a.engine.left_ == b.engine.left_ && a.engine.state_ == b.engine.state_ && a.spare_float == b.spare_float &&
         a.spare_double == b.spare_double;
}

bool is_freshly_seeded(const GeneratorState& state) { return state.engine.left_ == 1 && state.engine.next_ <= 1; }

}  // namespace

DrawLog::DrawLog(bool may_seed)
    : key_(Interception::key()), outer_(std::exchange(innermost_log, this)), may_seed_(may_seed) {
  const at::Generator& shared = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(impl_of(shared).mutex_);
  start_ = last_ = state_of(shared);
}

DrawLog::~DrawLog() { innermost_log = outer_; }

bool DrawLog::is_active() { return innermost_log != nullptr; }

void DrawLog::catch_up(const GeneratorState& now) {
  if (!is_same_state(now, last_) && !(may_seed_ && is_freshly_seeded(now))) start_ = now;
  last_ = now;
}

void DrawLog::note_move(const GeneratorState& from, const GeneratorState& to) {
  for (DrawLog* log = innermost_log; log != nullptr; log = log->outer_) {
    log->catch_up(from);
    log->last_ = to;
  }
}

void DrawLog::rewind() {
  const at::Generator& shared = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(impl_of(shared).mutex_);
  const GeneratorState now = state_of(shared);
  catch_up(now);
  set_state(shared, start_);
  note_move(now, start_);
}

void DrawLog::run_op(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack,
                     c10::function_ref<void()> run) {
  const at::Generator& shared = at::detail::getDefaultCPUGenerator();
  const auto position = schema.name().starts_with("aten::") ? schema.argumentIndexWithName("generator") : std::nullopt;
  c10::IValue* given = position ? &stack[stack.size() - schema.arguments().size() + *position] : nullptr;
  if (given == nullptr || (given->isGenerator() && given->toGenerator().defined() && given->toGenerator() != shared)) {
    return run();
  }
  if (lent_generator != nullptr) {
    *given = *lent_generator;
    return run();
  }

  const at::Generator copy = at::detail::createCPUGenerator();
  const std::lock_guard lock(impl_of(shared).mutex_);
  const GeneratorState before = state_of(shared);
  set_state(copy, before);
  *given = copy;
  lent_generator = &copy;
  const auto hand_back = c10::make_scope_exit([&] {
    lent_generator = nullptr;
    const GeneratorState after = state_of(copy);
    set_state(shared, after);
    note_move(before, after);
    for (DrawLog* log = innermost_log; log != nullptr; log = log->outer_) ++log->count_;
  });
  run();
}

}  // namespace kiln::record
