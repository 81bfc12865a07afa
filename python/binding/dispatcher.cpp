#include "python/binding/dispatcher.h"

#include <kiln/error.h>

#include <sstream>
#include <utility>

#include "python/binding/python_call.h"

namespace kiln::python {
namespace {

std::string unlisted_argument(const Flattener& arguments) {
  return "it is given " + arguments.unlisted + ", which a trace cannot stand for";
}

}  // namespace

Dispatcher::Dispatcher(serialize::State state, bool has_original, const py::list& loaded_checks)
    : engine_(std::move(state), has_original, make_guard(loaded_checks)) {}

py::object Dispatcher::call(py::handle host, py::handle module, py::handle args, py::handle kwargs) {
  if (dynamo_is_active() && engine_.has_original()) return host.attr("run_under_dynamo")(module, args, kwargs);
  refresh(host);
  const std::shared_ptr<const Binding> binding = binding_;
  if (binding->hooked && !module.is_none()) return host.attr("run_with_hooks")(module, args, kwargs);

  CallSite site{host, args, kwargs};
  site.tree = &site.flattened.describe_call(binding->parameters, args, kwargs);
  if (!site.flattened.unlisted.empty()) {
    return fall_back(host, unlisted_argument(site.flattened), !site.flattened.tensors.empty(), args, kwargs);
  }
  if (torch_function_mode_is_active() && engine_.has_original()) {
    return fall_back(host, "a TorchFunctionMode is active, as under `with torch.device(...)`", true, args, kwargs);
  }

  PythonCall call(*this, site, binding->training, untraceable_);
  runtime::Outcome outcome = engine_.call(call);
  untraceable_ = outcome.untraceable;
  if (!outcome.trace) return call.result();
  return rebuild(outcome.trace->results, std::move(outcome.outputs), site.flattened);
}

py::object Dispatcher::fall_back(py::handle host, const std::string& reason, bool warn, py::handle args,
                                 py::handle kwargs) {
  if (!engine_.has_original()) {
    const Report report = engine_.report();
    std::ostringstream message;
    message << "kiln: " << report.name << " was loaded without its original, and " << reason
            << ". It runs these calls:";
    for (const std::string& signature : report.signatures) message << "\n  " << signature;
    throw InputMismatch(message.str());
  }
  if (const std::string warning = engine_.note_fallback(reason); warn && !warning.empty()) host.attr("warn")(warning);
  return host.attr("run_original")(args, kwargs);
}

void Dispatcher::record_example(py::handle host, const py::tuple& args, const py::dict& kwargs) {
  refresh(host);
  const std::shared_ptr<const Binding> binding = binding_;
  CallSite site{host, args, kwargs};
  site.tree = &site.flattened.describe_call(binding->parameters, args, kwargs);
  if (!site.flattened.unlisted.empty()) {
    throw NotTraceable("kiln.compile: example_inputs cannot be recorded: " + unlisted_argument(site.flattened) +
                       ". Pass tensors, numbers, strings, and tuples, lists, dicts or dataclasses of them.");
  }
  PythonCall call(*this, site, binding->training, false);
  engine_.record_example(call);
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
