#include "runtime/record/interception.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <kiln/error.h>
#include <pthread.h>
#include <torch/library.h>

#include <string_view>

#include "runtime/record/autocast.h"
#include "runtime/record/draw_log.h"
#include "runtime/record/fast_draws.h"
#include "runtime/support/account.h"

namespace kiln::record {
namespace {

/// It lies above autograd and autocast, so composite ops such as `linear` arrive whole.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;
/// It lies below autograd, and above every backend.
constexpr c10::DispatchKey kLowerKey = c10::DispatchKey::Fake;

thread_local Interception::Observers thread_observers;
thread_local std::int64_t thread_ops_recorded = 0;

void observe_with(const Interception::Observers& observers) {
  if (observers.recorder != thread_observers.recorder) Tripwire::listen(observers.recorder);
  thread_observers = observers;
}

struct InsideOp {
  InsideOp() { thread_observers.is_inside_op = true; }
  ~InsideOp() { thread_observers.is_inside_op = false; }
  InsideOp(const InsideOp&) = delete;
  InsideOp& operator=(const InsideOp&) = delete;
};

bool may_draw(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) || !op.schema().name().starts_with("aten::");
}

template <Level kLevel>
void intercept_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  constexpr c10::DispatchKey kOwnKey = kLevel == Level::AboveAutograd ? kKey : kLowerKey;
  const auto redispatch = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kOwnKey), stack);
  };
  const auto [recorder, follower, is_inside_op, level] = thread_observers;
  // LibTorch copies the key to the threads that it starts, but not the observers.
  const bool is_observed = (recorder != nullptr || follower != nullptr) && !is_inside_op;
  if (kLevel == Level::BelowAutograd) {
    // On a CPU, these ops only call another for each tensor of a list.
    if (!is_observed || level != kLevel || op.schema().name().starts_with("aten::_foreach_")) return redispatch();
  } else if (is_observed && level != kLevel) {
    recorder->on_outer_op(op.schema());
    return without_cached_casts(redispatch);
  }
  std::optional<WithoutAutocast> as_replayed;
  if (kLevel == Level::AboveAutograd && is_observed && is_autocasting()) {
    if (autocast_reaches(op)) return without_cached_casts(redispatch);
    as_replayed.emplace();
  }
  const c10::impl::ExcludeDispatchKeyGuard hidden(kKey);
  const auto run = [&] {
    if (!may_draw(op)) return redispatch();
    const auto draw = [&] {
      if (kLevel != Level::AboveAutograd || !draw_in_bulk(op.schema(), *stack)) redispatch();
    };
    if (!DrawLog::is_active()) return draw();
    // An op such as `dropout` takes no generator, and leaves the drawing to one of the ops that it is made of.
    const auto local = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard shown(local.included_, local.excluded_.remove(kKey));
    DrawLog::run_op(op.schema(), *stack, draw);
  };
  if (!is_observed) return run();
  const InsideOp inside;
  if (recorder == nullptr) return follower->on_op(op, *stack, run);
  ++thread_ops_recorded;
  recorder->on_op(op, *stack, [&] {
    const runtime::Account::ModelsOwn own_time;
    thread_observers.follower != nullptr ? thread_observers.follower->on_op(op, *stack, run) : run();
  });
}

std::unique_ptr<at::ObserverContext> intercept_hidden_item(const at::RecordFunction& call) {
  if (!Interception::is_recording() || Interception::is_inside_op() || !c10::impl::tls_is_dispatch_key_excluded(kKey))
    return {};
  if (std::string_view(call.name()) == "aten::item") {
    const InsideOp inside;
    thread_observers.recorder->on_hidden_item(call.inputs()[0].toTensor());
  }
  return {};
}

/// The registration is never undone, since other threads may be recording while the process exits.
template <Level kLevel>
const torch::Library* claim_key(c10::DispatchKey key) {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) {
    throw Error(c10::str(
        "kiln cannot record: another library, such as torchdistx or a second copy of kiln, has taken PyTorch's ", key,
        " dispatch key. Use the two in separate processes."));
  }
  // A child that a followed call starts, such as a data loader's worker, never returns to the end of that call.
  pthread_atfork(nullptr, nullptr, [] { thread_observers.follower = nullptr; });
  auto* library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept_op<kLevel>>());
  return library;
}

}  // namespace

c10::DispatchKey Interception::key() {
  // Kept although nothing reads it, or leak checkers would report the registration.
  [[gnu::used]] static const torch::Library* const registration = claim_key<Level::AboveAutograd>(kKey);
  return kKey;
}

Interception::Interception(Recording& recorder, Level level)
    : key_(key()),
      outer_(thread_observers),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(intercept_hidden_item).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {
  if (level == Level::BelowAutograd) {
    [[gnu::used]] static const torch::Library* const registration = claim_key<Level::BelowAutograd>(kLowerKey);
    lower_key_.emplace(kLowerKey);
  }
  observe_with({.recorder = &recorder, .level = level});
  thread_ops_recorded = 0;
}

Interception::Interception(OpObserver& follower) : key_(key()), outer_(thread_observers) {
  observe_with({.recorder = outer_.recorder, .follower = &follower, .level = outer_.level});
}

Interception::~Interception() {
  observe_with(outer_);
  if (callback_ != 0) at::removeCallback(callback_);
}

Interception::Pause::Pause() : paused_(thread_observers), keys_(c10::impl::tls_local_dispatch_key_set()) {
  observe_with({});
  // A log of draws still needs the key.
  c10::impl::tls_set_dispatch_key_included(kKey, DrawLog::is_active());
  c10::impl::tls_set_dispatch_key_excluded(kKey, false);
}

Interception::Pause::~Pause() {
  c10::impl::tls_set_dispatch_key_included(kKey, keys_.included_.has(kKey));
  c10::impl::tls_set_dispatch_key_excluded(kKey, keys_.excluded_.has(kKey));
  observe_with(paused_);
}

Interception::Reentry::Reentry() {
  thread_observers.is_inside_op = false;
  c10::impl::tls_set_dispatch_key_excluded(kKey, false);
}

Interception::Reentry::~Reentry() {
  c10::impl::tls_set_dispatch_key_excluded(kKey, true);
  thread_observers.is_inside_op = true;
}

std::int64_t Interception::ops_recorded() { return thread_ops_recorded; }

bool Interception::is_recording() { return thread_observers.recorder != nullptr; }

OpObserver* Interception::follower() { return thread_observers.follower; }

bool Interception::is_inside_op() { return thread_observers.is_inside_op; }

}  // namespace kiln::record
