#include "runtime/record/interception.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <kiln/error.h>
#include <torch/library.h>

#include <string_view>

#include "runtime/record/draw_log.h"

namespace kiln::record {
namespace {

/// It lies above autograd and autocast, so composite ops such as `linear` arrive whole.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

thread_local Interception::Observer* thread_observer = nullptr;
thread_local bool thread_is_inside_op = false;

struct InsideOp {
  InsideOp() { thread_is_inside_op = true; }
  ~InsideOp() { thread_is_inside_op = false; }
  InsideOp(const InsideOp&) = delete;
  InsideOp& operator=(const InsideOp&) = delete;
};

bool may_draw(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) || !op.schema().name().starts_with("aten::");
}

void intercept_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard hidden(kKey);
  const auto redispatch = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  };
  const auto run = [&] {
    if (!DrawLog::is_active() || !may_draw(op)) return redispatch();
    // An op such as `dropout` takes no generator, and leaves the drawing to one of the ops that it is made of.
    const auto local = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard shown(local.included_, local.excluded_.remove(kKey));
    DrawLog::run_op(op.schema(), *stack, redispatch);
  };
  // LibTorch copies the key to the threads that it starts, but not the observer.
  if (thread_observer == nullptr || thread_is_inside_op) {
    run();
    return;
  }
  const InsideOp inside;
  thread_observer->on_op(op, *stack, run);
}

std::unique_ptr<at::ObserverContext> intercept_hidden_item(const at::RecordFunction& call) {
  if (thread_observer == nullptr || thread_is_inside_op || !c10::impl::tls_is_dispatch_key_excluded(kKey)) return {};
  if (std::string_view(call.name()) == "aten::item") {
    const InsideOp inside;
    thread_observer->on_hidden_item(call.inputs()[0].toTensor());
  }
  return {};
}

/// The registration is never undone, since other threads may be recording while the process exits.
const torch::Library* claim_key() {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey)) {
    throw Error(
        "kiln cannot record: another library, such as torchdistx or a second copy of kiln, has taken PyTorch's "
        "DeferredInit dispatch key. Use the two in separate processes.");
  }
  auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept_op>());
  return library;
}

}  // namespace

c10::DispatchKey Interception::key() {
  // Kept although nothing reads it, or leak checkers would report the registration.
  [[gnu::used]] static const torch::Library* const registration = claim_key();
  return kKey;
}

Interception::Interception(Observer& observer)
    : key_(key()),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(intercept_hidden_item).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {
  thread_observer = &observer;
  Tripwire::listen(&observer);
}

Interception::~Interception() {
  Tripwire::listen(nullptr);
  thread_observer = nullptr;
  at::removeCallback(callback_);
}

bool Interception::is_active() { return thread_observer != nullptr; }

bool Interception::is_inside_op() { return thread_is_inside_op; }

}  // namespace kiln::record
