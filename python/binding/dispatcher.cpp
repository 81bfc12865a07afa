#include "python/binding/dispatcher.h"

#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <sstream>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "python/binding/bindings.h"
#include "python/binding/collector_pause.h"
#include "python/binding/python_call.h"
#include "runtime/plan/thread_limit.h"
#include "runtime/record/interception.h"
#include "runtime/record/recorder.h"
#include "runtime/support/fork_safety.h"

namespace kiln::python {
namespace {

/// Such a call goes to the original whatever its floats are.
bool differentiates_an_argument(const Flattener& arguments) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(arguments.tensors, &at::Tensor::requires_grad);
}

py::int_ id_of(const at::Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(wrap(tensor).ptr()); }

/// From the `id` of each weight that has made way for another under its name, to that other.
py::dict replacements_between(const runtime::Weights& before, const runtime::Weights& after) {
  std::unordered_map<std::string_view, const at::Tensor*> earlier;
  for (const runtime::Weight& row : before) earlier.emplace(row.name, &row.tensor);
  py::dict replacements;
  for (const runtime::Weight& row : after) {
    const auto old = earlier.find(row.name);
    if (old == earlier.end() || old->second->is_same(row.tensor)) continue;
    replacements[id_of(*old->second)] = wrap(row.tensor);
  }
  return replacements;
}

py::object result_of(runtime::Outcome&& outcome, const PythonCall& call, const CallSite& site) {
  if (!outcome.trace) return call.result();
  const auto* guard = static_cast<const StateGuard*>(outcome.guard.get());
  return rebuild(outcome.trace->results, std::move(outcome.outputs), site.flattened,
                 guard != nullptr ? py::handle(guard->own_results()) : py::handle());
}

}  // namespace

Dispatcher::Dispatcher(const serialize::State& state, bool has_original, const py::list& loaded_checks,
                       const runtime::Commons& commons)
    : engine_(runtime::contents_of(state), has_original, commons, make_guard(loaded_checks)) {
  if (!has_original) stored_floats_ = varying_floats_of(engine_.traces());
  floats_.note_declared(engine_.traces());
}

py::object Dispatcher::call(py::handle host, py::handle module, py::handle args, py::handle kwargs) {
  support::leave_parents_pool();
  if (dynamo_is_active() && engine_.has_original()) return host.attr("run_under_dynamo")(module, args, kwargs);
  // A model that rebinds a buffer on each call would otherwise pay for a new table each time, only to fall back.
  if (const auto binding = keeps_falling_back_ ? binding_ : nullptr; binding && binding->guard->holds()) {
    put_off_refresh_ = !binding->table_guard->holds();
  } else {
    refresh(host);
  }
  for (;;) {
    try {
      return call_as_bound(host, module, args, kwargs);
    } catch (const OutdatedTable&) {
      refresh(host);
    }
  }
}

py::object Dispatcher::call_as_bound(py::handle host, py::handle module, py::handle args, py::handle kwargs) {
  const std::shared_ptr<const Binding> binding = binding_;
  if (binding->hooked && !module.is_none()) return host.attr("run_with_hooks")(module, args, kwargs);
  if (has_adapter && !record::Interception::is_recording() && !torch_function_mode_is_active()) {
    // The adapter's plans serve the call better than another wrapper's would.
    const record::Interception::Pause unfollowed;
    py::object result = host.attr("adapt")(args, kwargs);
    if (result.ptr() != Py_NotImplemented) return result;
  }

  CallSite site{host, args, kwargs};
  site.describe(binding->parameters);
  if (!site.flattened.unlisted.empty()) {
    const std::string reason = "it is given " + site.flattened.unlisted + ", which a trace cannot stand for";
    return engine_.has_original() && !engine_.options().strict ? follow_unlisted(site, reason)
                                                               : fall_back(site, reason);
  }
  if (!engine_.has_original()) {
    return stored_floats_.size() > 1 ? serve_as_stored(site, *binding) : serve(site, *binding, {});
  }
  if (torch_function_mode_is_active()) {
    return fall_back(site, "a TorchFunctionMode is active, as under `with torch.device(...)`");
  }
  // A warm-up compiles floats as constants.
  const ArgumentNames varying = engine_.options().compile_on_call ? floats_.in(*site.tree) : ArgumentNames();
  if (varying.empty() || differentiates_an_argument(site.flattened)) return serve(site, *binding, {});
  return serve_with_varying(site, *binding, varying);
}

py::object Dispatcher::call_compiled(const py::tuple& args, const py::dict& kwargs) {
  const py::object host = py::cast(this);
  refresh(host);
  const std::shared_ptr<const Binding> binding = binding_;
  CallSite site{host, args, kwargs};
  site.describe(binding->parameters);
  if (!site.flattened.unlisted.empty()) return py::none();
  PythonCall call(*this, site, binding->training);
  std::optional<runtime::Outcome> outcome = engine_.call_compiled(call);
  return outcome ? result_of(std::move(*outcome), call, site) : py::none();
}

py::object Dispatcher::serve(CallSite& site, const Binding& binding, const ArgumentNames& varying) {
  site.flattened.vary(varying);
  PythonCall call(*this, site, binding.training);
  runtime::Outcome outcome = engine_.call(call);
  keeps_falling_back_ = outcome.untraceable && !call.was_recorded() && engine_.has_original();
  if (outcome.untraceable) {
    // The refusal would stand for every value, and other values may take a path that can be traced.
    floats_.keep_constant(varying);
  } else if (outcome.trace || (call.was_recorded() && !call.inputs().empty())) {
    floats_.note_compiled(*site.tree);
  }
  return result_of(std::move(outcome), call, site);
}

py::object Dispatcher::serve_with_varying(CallSite& site, const Binding& binding, const ArgumentNames& varying) {
  ArgumentNames needed;
  try {
    return serve(site, binding, varying);
  } catch (const py::error_already_set& error) {
    if (varying.empty() || !error.matches(py::module_::import("kiln._floats.watch").attr("NeedsValues"))) throw;
    for (const py::handle name : error.value().attr("args")) needed.insert(name.cast<std::string>());
  }
  ArgumentNames rest = varying;
  std::erase_if(rest, [&](const std::string& name) { return needed.contains(name); });
  CallSite again{site.host, site.args, site.kwargs};
  again.describe(binding.parameters);
  py::object result = serve_with_varying(again, binding, rest);
  // Not before: an error of the model's own, as for a value that it rejects, says nothing of later calls.
  floats_.keep_constant(needed);
  return result;
}

py::object Dispatcher::serve_as_stored(const CallSite& site, const Binding& binding) {
  const std::size_t first = last_stored_floats_;
  for (std::size_t tried = 0;; ++tried) {
    const std::size_t choice = (first + tried) % stored_floats_.size();
    CallSite again{site.host, site.args, site.kwargs};
    again.describe(binding.parameters);
    try {
      py::object result = serve(again, binding, stored_floats_[choice]);
      last_stored_floats_ = choice;
      return result;
    } catch (const InputMismatch&) {
      if (tried + 1 == stored_floats_.size()) throw;
    }
  }
}

py::object Dispatcher::fall_back(const CallSite& site, const std::string& reason) {
  if (!engine_.has_original()) {
    const Report report = engine_.report();
    std::ostringstream message;
    message << "kiln: " << report.name << " was loaded without its original, and " << reason
            << ". It runs these calls:";
    for (const std::string& signature : report.signatures) message << "\n  " << signature;
    throw InputMismatch(message.str());
  }
  // Inside another wrapper's trace nothing falls back: the original's ops belong to that trace.
  if (record::Recorder::is_recording()) return site.host.attr("run_original")(site.args, site.kwargs);
  if (const std::string warning = engine_.note_fallback(reason); !warning.empty()) site.host.attr("warn")(warning);
  const runtime::ThreadLimit limit(engine_.options().threads);
  return site.host.attr("run_original")(site.args, site.kwargs);
}

py::object Dispatcher::follow_unlisted(const CallSite& site, const std::string& reason) {
  py::object result;
  const auto run = [&] { result = site.host.attr("run_original")(site.args, site.kwargs); };
  const bool is_nested = record::Interception::is_recording() || record::Interception::is_following();
  if (!engine_.follow_code(run, site.flattened.tensors, reason, paces_["forward"]) && !is_nested) {
    std::ignore = engine_.note_fallback(reason);
  }
  return result;
}

py::object Dispatcher::follow(const std::string& reason, const py::object& code, const py::tuple& args,
                              const py::dict& kwargs) {
  support::leave_parents_pool();
  std::vector<at::Tensor> inputs;
  const auto note_input = [&](py::handle value) {
    if (is_tensor(value)) inputs.push_back(tensor_of(value));
  };
  for (const py::handle value : args) note_input(value);
  for (const auto item : kwargs) note_input(item.second);
  py::object result;
  const auto run = [&] { result = code(*args, **kwargs); };
  engine_.follow_code(run, inputs, reason, paces_[reason]);
  return result;
}

void Dispatcher::with_example(const py::tuple& args, const py::dict& kwargs,
                              c10::function_ref<void(runtime::Call&)> use) {
  const py::object host = py::cast(this);
  const CollectorPause pause;
  host.attr("initialise_lazy_root")(args, kwargs);
  keeps_falling_back_ = false;
  refresh(host);
  const std::shared_ptr<const Binding> binding = binding_;
  CallSite site{host, args, kwargs};
  site.describe(binding->parameters);
  site.flattened.refuse_unlisted_example();
  PythonCall call(*this, site, binding->training);
  use(call);
  floats_.note_declared(engine_.traces());
}

serialize::State Dispatcher::snapshot() {
  refresh(py::cast(this));
  const CallScope no_call(nullptr);
  return runtime::state_of(engine_, binding_->training);
}

void Dispatcher::bind(const py::list& rows, std::vector<bool> training, std::string parameters, bool hooked,
                      const py::list& checks, const py::list& table_checks) {
  runtime::Weights weights = runtime::weights_of(table_from(rows));
  const py::dict replacements = replacements_between(*engine_.weights(), weights);
  std::vector<std::pair<std::shared_ptr<StateGuard>, py::object>> followers;
  if (!replacements.empty()) {
    const py::object follow = py::module_::import("kiln._guards.replacing").attr("with_new_weights");
    for (const auto& guard : trace_guards()) followers.emplace_back(guard, follow(guard->checks(), replacements));
  }
  // No Python code runs from here on, so that no other thread sees new guards beside old weights.
  for (const auto& [guard, followed] : followers)
    followed.is_none() ? guard->retire() : guard->follow_new_weights(followed);
  engine_.bind(std::move(weights));
  binding_ = std::make_shared<const Binding>(collectable_guard(checks), collectable_guard(table_checks),
                                             std::move(training), Parameters(std::move(parameters)), hooked);
  ++bindings_made_;
}

bool Dispatcher::refresh(py::handle host) {
  const std::shared_ptr<const Binding> binding = binding_;
  const bool is_outdated = !binding || !binding->guard->holds() || !binding->table_guard->holds();
  if (is_outdated) host.attr("describe_original")();
  put_off_refresh_ = false;
  return is_outdated;
}

std::vector<std::shared_ptr<StateGuard>> Dispatcher::trace_guards() const {
  std::vector<std::shared_ptr<StateGuard>> guards;
  for (const auto& weak : trace_guards_) {
    auto guard = weak.lock();
    if (guard && !guard->is_retired()) guards.push_back(std::move(guard));
  }
  return guards;
}

bool Dispatcher::follow_replaced_constants() {
  const py::module_ replacing = py::module_::import("kiln._guards.replacing");
  bool followed = false;
  for (const auto& guard : trace_guards()) {
    const py::dict replacements = replacing.attr("replaced_weights")(guard->checks());
    if (replacements.empty()) continue;
    const py::object checks = replacing.attr("with_new_weights")(guard->checks(), replacements);
    if (checks.is_none()) continue;
    // The old checks keep the old weights alive, so that no Python code runs between the next two steps.
    const py::tuple old_checks = guard->checks();
    guard->follow_new_weights(checks);
    engine_.replace_constants(*guard, [&](const at::Tensor& old) {
      const py::int_ id = id_of(old);
      return replacements.contains(id) ? tensor_of(replacements[id]) : old;
    });
    ++bindings_made_;
    followed = true;
  }
  return followed;
}

void Dispatcher::retire_replaced_guards() {
  const py::object keeps_weights = py::module_::import("kiln._guards.replacing").attr("keeps_replaced_weights");
  for (const auto& guard : trace_guards()) {
    // One trace's grace lets a model go back and forth between two states.
    if (!guard->holds_for_the_model() && guard->stayed_stale() && keeps_weights(guard->checks()).cast<bool>())
      guard->retire();
  }
}

std::shared_ptr<StateGuard> Dispatcher::make_guard(const py::list& checks) {
  auto guard = collectable_guard(checks);
  std::erase_if(trace_guards_, [](const auto& other) { return other.expired(); });
  trace_guards_.push_back(guard);
  return guard;
}

std::shared_ptr<StateGuard> Dispatcher::collectable_guard(const py::list& checks) {
  auto guard = std::make_shared<StateGuard>(checks);
  std::erase_if(guards_, [](const auto& other) { return other.expired(); });
  guards_.push_back(guard);
  return guard;
}

int Dispatcher::traverse(visitproc visit, void* arg) const {
  for (const auto& weak : guards_) {
    if (const auto guard = weak.lock()) {
      if (const int status = guard->traverse(visit, arg); status != 0) return status;
    }
  }
  return 0;
}

void Dispatcher::clear() {
  for (const auto& weak : std::exchange(guards_, {})) {
    if (const auto guard = weak.lock()) guard->retire();
  }
}

}  // namespace kiln::python
