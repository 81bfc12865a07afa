#include "python/binding/python_call.h"

#include <c10/core/GradMode.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <exception>
#include <utility>

#include "python/binding/collector_pause.h"
#include "runtime/support/host_lock.h"

namespace kiln::python {
namespace {

struct PythonInterrupt : py::error_already_set, runtime::Interrupted {
  explicit PythonInterrupt(const py::error_already_set& error) : py::error_already_set(error) {}
};

/// The coarse clock costs a few nanoseconds, which even the shortest call can spare.
std::int64_t coarse_milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

void without_gil(c10::function_ref<void()> work) {
  // Not a destructor's job: taking the GIL ends a daemon thread at exit, by an unwinding that a destructor would abort.
  std::exception_ptr error;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
}

[[maybe_unused]] const support::Unlocker registered_unlocker = support::without_host_lock() =
    [](c10::function_ref<void()> work) { PyGILState_Check() != 0 ? without_gil(work) : work(); };

}  // namespace

PythonCall::PythonCall(Dispatcher& dispatcher, const CallSite& site, const std::vector<bool>& training)
    : Call(site.flattened.tensors, training),
      dispatcher_(&dispatcher),
      site_(&site),
      bindings_made_(dispatcher.bindings_made()),
      facts_{inputs(), site.args, site.kwargs, site.flattened.tensor_attributes},
      scope_(&facts_) {}

void PythonCall::run_original() {
  try {
    if (!std::exchange(is_recording_, false)) {
      result_ = site_->host.attr("run_original")(site_->args, site_->kwargs);
      return;
    }
    // No frame of kiln's own may lie on the path of a run that is not watched.
    const py::object target = watch_ ? watch_.attr("run") : site_->host.attr("forward");
    const auto run = [&] {
      result_ = watch_ ? target(site_->args, site_->kwargs) : target(*site_->args, **site_->kwargs);
    };
    path_ ? path_->take(run) : run();
  } catch (const py::error_already_set& error) {
    pass_on_interrupt(error);
    throw;
  }
}

bool PythonCall::is_training_step() const {
  return is_recording_ ? is_step_
                       : dispatcher_->goes_backward && c10::GradMode::is_enabled() && site_->flattened.varied.empty();
}

void PythonCall::begin_trace(bool revocable) {
  if (dispatcher_->has_put_off_refresh()) throw OutdatedTable();
  const CollectorPause pause;
  contents_before_ = site_->flattened.contents();
  is_step_ = !revocable && is_training_step();
  is_recording_ = true;
  watch_ = py::object();
  path_ = site_->flattened.varied.empty() ? std::make_unique<CodePath>() : nullptr;
  const auto has_precedent = [](const auto& guard) {
    return static_cast<const StateGuard&>(*guard).precedent.has_value();
  };
  // Only a watch can stand in for an optimizer's step.
  if (precedents != nullptr && precedents->may_suffice && !is_step_ &&
      !std::exchange(dispatcher_->has_met_new_path, false) && std::ranges::any_of(precedents->guards, has_precedent))
    return;

  if (!revocable && dispatcher_->follow_replaced_constants()) throw OutdatedTable();
  dispatcher_->retire_replaced_guards();
  py::list floats;
  for (const auto [child, leaf] : site_->flattened.varied) {
    floats.append(py::dict(py::arg("name") = argument_name(*site_->tree, child), py::arg("position") = child,
                           py::arg("tensor") = wrap(inputs()[leaf])));
  }
  watch_ = site_->host.attr("watch")(wrap_all(inputs()), floats, revocable, is_step_);
  // The signature names these, such as the class of an argument, but does not describe their state.
  for (const py::object& named : site_->flattened.named) watch_.attr("reads").attr("reach")(named, "");
}

runtime::HostFindings PythonCall::end_trace() {
  const CollectorPause pause;
  Flattener results(&site_->flattened);
  runtime::HostFindings run;
  run.results = results.describe_result(result_, contents_before_);

  const bool rebound = dispatcher_->refresh(site_->host);
  has_earlier_guard_ = false;
  if (watch_) {
    read_findings(run, results, rebound);
    // Its sizes can then share an entry with the earlier ones.
    const bool is_plain =
        run.refusal.empty() && run.effect.empty() && run.behind_inputs.empty() && !guard_->own_results();
    const py::object reads = watch_.attr("reads");
    if (path_ && is_plain && !reads.attr("has_mutable_memos")().cast<bool>() && !adopt_earlier_guard(run)) {
      path_->note_reached(reads.attr("owners")());
      guard_->precedent = {std::move(*path_), run.differentiable, run.ignores_grad_mode, run.distinct_inputs};
    }
  } else if (rebound || !results.unlisted.empty() || !adopt_earlier_guard(run)) {
    py::list never;
    never.append(py::module_::import("kiln._guards.checks").attr("NEVER"));
    run.guard = guard_ = dispatcher_->make_guard(never);
    if (!results.unlisted.empty()) run.refusal = "it returns " + results.unlisted + ", which a trace cannot stand for";
    dispatcher_->has_met_new_path = true;
  }
  run.outputs = std::move(results.tensors);
  return run;
}

bool PythonCall::adopt_earlier_guard(runtime::HostFindings& run) {
  if (precedents == nullptr) return false;
  for (const auto& earlier : precedents->guards) {
    const auto guard = std::const_pointer_cast<StateGuard>(std::static_pointer_cast<const StateGuard>(earlier));
    if (!guard->precedent) continue;
    // A save keeps a run that no guard covers only if it is recorded again with the same findings. These are likeliest.
    if (!watch_) {
      run.differentiable = guard->precedent->differentiable;
      run.ignores_grad_mode = guard->precedent->ignores_grad_mode;
      run.distinct_inputs = guard->precedent->distinct_inputs;
    }
    if (!guard->precedent->path.covers(*path_) || !guard->holds()) continue;
    run.guard = guard_ = guard;
    return has_earlier_guard_ = true;
  }
  return false;
}

void PythonCall::read_findings(runtime::HostFindings& run, const Flattener& results, bool rebound) {
  const py::object findings = watch_.attr("finish")(wrap_all(results.tensors), results.unlisted, rebound);
  run.guard = guard_ = dispatcher_->make_guard(findings.attr("checks"));
  py::dict own_results;
  for (std::size_t i = 0; i < results.containers.size(); ++i) {
    const py::object& container = results.containers[i];
    if (watch_.attr("reads").attr("has_reached")(container).cast<bool>())
      own_results[py::int_(results.container_nodes[i])] = container;
  }
  guard_->set_companions(findings.attr("lock"), own_results);
  run.refusal = findings.attr("refusal").cast<std::string>();
  run.effect = findings.attr("effect").cast<std::string>();
  for (const py::handle tensor : findings.attr("overwritten")) run.overwritten.push_back(tensor_of(tensor));
  for (const py::handle ops : findings.attr("clock_reads")) run.clock_reads.push_back(ops.cast<std::int64_t>());
  run.may_settle = findings.attr("may_settle").cast<bool>();
  run.differentiable = findings.attr("differentiable").cast<bool>();
  run.ignores_grad_mode = findings.attr("ignores_grad_mode").cast<bool>();
  for (const py::handle position : findings.attr("distinct_inputs"))
    run.distinct_inputs.push_back(position.cast<std::int32_t>());
  for (const py::handle field : findings.attr("gradient_fields")) {
    const auto pair = py::reinterpret_borrow<py::tuple>(field);
    run.gradient_fields.push_back({tensor_of(pair[0]), pair[1].is_none() ? at::Tensor() : tensor_of(pair[1])});
  }
  if (c10::GradMode::is_enabled()) dispatcher_->goes_backward = findings.attr("goes_backward").cast<bool>();
  for (const py::handle base : findings.attr("behind_inputs")) run.behind_inputs.push_back(tensor_of(base));
}

runtime::HostChanges PythonCall::begin_take_back() {
  if (!watch_) return {};
  site_->flattened.restore(contents_before_);
  const py::object undo = std::exchange(watch_, py::object()).attr("undo")();
  runtime::HostChanges changes{undo.attr("kind").cast<runtime::HostChanges::Kind>()};
  for (const py::handle weight : undo.attr("initialised")) changes.initialised.push_back(tensor_of(weight));
  changes.put_back = [this, undo] {
    undo.attr("put_back")();
    dispatcher_->refresh(site_->host);
  };
  return changes;
}

std::string PythonCall::location() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("kiln._guards.location").attr("users_line")().cast<std::string>();
}

void PythonCall::unlocked(c10::function_ref<void()> work) { without_gil(work); }

bool PythonCall::run_plan(const runtime::HostGuard* guard, c10::function_ref<void()> work) {
  if (dispatcher_->has_put_off_refresh() && !was_recorded()) throw OutdatedTable();
  const auto* state_guard = static_cast<const StateGuard*>(guard);
  const py::object lock = state_guard != nullptr ? state_guard->lock() : py::object();
  if (!lock) return Call::run_plan(guard, work);

  lock.attr("acquire")();
  bool ran = false;
  try {
    ran = dispatcher_->bindings_made() == bindings_made_ && guard->holds() && Call::run_plan(guard, work);
  } catch (const std::exception&) {
    lock.attr("release")();
    throw;
  }
  lock.attr("release")();
  return ran;
}

void PythonCall::check_for_interrupt() {
  // Taking the GIL from a busy thread costs some milliseconds.
  constexpr std::int64_t kMillisecondsBetweenChecks = 50;
  if (signals_checked_at_ == 0) signals_checked_at_ = coarse_milliseconds();
  if (coarse_milliseconds() - signals_checked_at_ < kMillisecondsBetweenChecks) return;
  // Python handles signals only on the main thread.
  if (gettid() == getpid()) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw PythonInterrupt(py::error_already_set());
  }
  signals_checked_at_ = coarse_milliseconds();
}

void PythonCall::pass_on_interrupt(const std::exception& error) {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  const py::gil_scoped_acquire gil;
  if (raised != nullptr && !raised->matches(PyExc_Exception)) throw PythonInterrupt(*raised);
}

void PythonCall::warn(const std::string& message) { site_->host.attr("warn")(message); }

}  // namespace kiln::python
