#include "python/binding/dispatcher.h"

#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "compiler/trace/fork_safety.h"
#include "compiler/trace/recorder.h"
#include "python/binding/python_call.h"

namespace kiln::python {
namespace {

std::string unlisted_argument(const Flattener& arguments) {
  return "it is given " + arguments.unlisted + ", which a trace cannot stand for";
}

/// Such a call goes to the original whatever its floats are.
bool differentiates_an_argument(const Flattener& arguments) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(arguments.tensors, &at::Tensor::requires_grad);
}

}  // namespace

Dispatcher::Dispatcher(serialize::State state, bool has_original, const py::list& loaded_checks)
    : engine_(std::move(state), has_original, make_guard(loaded_checks)) {
  if (!has_original) stored_floats_ = varying_floats_of(engine_.traces());
  floats_.note_declared(engine_.traces());
}

py::object Dispatcher::call(py::handle host, py::handle module, py::handle args, py::handle kwargs) {
  trace::leave_parents_pool();
  if (dynamo_is_active() && engine_.has_original()) return host.attr("run_under_dynamo")(module, args, kwargs);
  refresh(host);
  const std::shared_ptr<const Binding> binding = binding_;
  if (binding->hooked && !module.is_none()) return host.attr("run_with_hooks")(module, args, kwargs);

  CallSite site{host, args, kwargs};
  site.describe(binding->parameters);
  if (!site.flattened.unlisted.empty()) {
    return fall_back(site, unlisted_argument(site.flattened), !site.flattened.tensors.empty());
  }
  if (!engine_.has_original()) {
    return stored_floats_.size() > 1 ? serve_as_stored(site, *binding) : serve(site, *binding, {});
  }
  if (torch_function_mode_is_active()) {
    return fall_back(site, "a TorchFunctionMode is active, as under `with torch.device(...)`", true);
  }
  // A warm-up compiles floats as constants.
  const ArgumentNames varying = engine_.options().compile_on_call ? floats_.in(*site.tree) : ArgumentNames();
  if (varying.empty() || differentiates_an_argument(site.flattened)) return serve(site, *binding, {});
  return serve_with_varying(site, *binding, varying);
}

py::object Dispatcher::serve(CallSite& site, const Binding& binding, const ArgumentNames& varying) {
  site.flattened.vary(varying);
  PythonCall call(*this, site, binding.training, untraceable_);
  runtime::Outcome outcome = engine_.call(call);
  if (outcome.untraceable) {
    untraceable_ = true;
    // The refusal would stand for every value, and other values may take a path that can be traced.
    floats_.keep_constant(varying);
  } else if (outcome.trace || (call.was_recorded() && !call.inputs().empty())) {
    floats_.note_compiled(*site.tree);
  }
  if (!outcome.trace) return call.result();
  return rebuild(outcome.trace->results, std::move(outcome.outputs), site.flattened);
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

py::object Dispatcher::fall_back(const CallSite& site, const std::string& reason, bool warn) {
  if (!engine_.has_original()) {
    const Report report = engine_.report();
    std::ostringstream message;
    message << "kiln: " << report.name << " was loaded without its original, and " << reason
            << ". It runs these calls:";
    for (const std::string& signature : report.signatures) message << "\n  " << signature;
    throw InputMismatch(message.str());
  }
  // Inside another wrapper's trace nothing falls back: the original's ops belong to that trace.
  if (trace::Recorder::is_recording()) return site.host.attr("run_original")(site.args, site.kwargs);
  if (const std::string warning = engine_.note_fallback(reason); warn && !warning.empty())
    site.host.attr("warn")(warning);
  // Some steps of a model that is given no tensor, but a PIL image or an array, may be given one.
  return site.host.attr(site.flattened.tensors.empty() ? "run_with_children" : "run_original")(site.args, site.kwargs);
}

void Dispatcher::with_example(py::handle host, const py::tuple& args, const py::dict& kwargs,
                              c10::function_ref<void(runtime::Call&)> use) {
  refresh(host);
  const std::shared_ptr<const Binding> binding = binding_;
  CallSite site{host, args, kwargs};
  site.describe(binding->parameters);
  if (!site.flattened.unlisted.empty()) {
    throw NotTraceable("kiln: example_inputs cannot be recorded: " + unlisted_argument(site.flattened) +
                       ". Pass tensors, numbers, strings, and tuples, lists, dicts or dataclasses of them.");
  }
  PythonCall call(*this, site, binding->training, false);
  use(call);
  floats_.note_declared(engine_.traces());
}

serialize::State Dispatcher::snapshot(py::handle host) {
  refresh(host);
  const CallScope no_call(nullptr);
  return engine_.snapshot(binding_->training);
}

void Dispatcher::bind(std::vector<serialize::TableEntry> tensors, std::vector<bool> training, std::string parameters,
                      bool hooked, const py::list& checks) {
  engine_.bind(std::move(tensors));
  binding_ = std::make_shared<const Binding>(make_guard(checks), std::move(training), Parameters(std::move(parameters)),
                                             hooked);
}

bool Dispatcher::refresh(py::handle host) {
  if (const std::shared_ptr<const Binding> binding = binding_; binding && binding->guard->holds()) return false;
  host.attr("describe_original")();
  return true;
}

std::shared_ptr<StateGuard> Dispatcher::make_guard(const py::list& checks) {
  auto guard = std::make_shared<StateGuard>(checks);
  std::erase_if(guards_, [](const auto& other) { return other.expired(); });
  guards_.push_back(guard);
  return guard;
}

int Dispatcher::traverse(visitproc visit, void* arg) const {
  for (const auto& weak : guards_) {
    if (const auto guard = weak.lock()) Py_VISIT(guard->referent());
  }
  return 0;
}

void Dispatcher::clear() {
  for (const auto& weak : std::exchange(guards_, {})) {
    if (const auto guard = weak.lock()) guard->clear();
  }
}

}  // namespace kiln::python
