#include "python/binding/python_call.h"

#include <exception>
#include <utility>

namespace kiln::python {

PythonCall::PythonCall(Dispatcher& dispatcher, const CallSite& site, const std::vector<bool>& training,
                       bool compile_children)
    : Call(site.flattened.tensors, training),
      dispatcher_(&dispatcher),
      site_(&site),
      compile_children_(compile_children),
      facts_{inputs(), static_cast<std::size_t>(PyTuple_GET_SIZE(site.args.ptr())), site.flattened.tensor_attributes},
      scope_(&facts_) {}

void PythonCall::run_original() {
  const py::object run =
      watch_ ? watch_.attr("run") : site_->host.attr(compile_children_ ? "run_with_children" : "run_original");
  result_ = run(site_->args, site_->kwargs);
}

void PythonCall::begin_trace() {
  py::list floats;
  for (const auto [child, leaf] : site_->flattened.varied) {
    floats.append(py::make_tuple(argument_name(*site_->tree, child), child, wrap(inputs()[leaf])));
  }
  watch_ = site_->host.attr("watch")(wrap_all(inputs()), floats);
  for (const py::object& named : site_->flattened.named) watch_.attr("reach")(named);
  contents_before_ = site_->flattened.contents();
}

runtime::TracedRun PythonCall::end_trace() {
  const py::object watch = std::exchange(watch_, py::object());
  Flattener results(&site_->flattened);
  runtime::TracedRun run;
  run.results = results.describe_result(result_, contents_before_);

  const bool rebound = dispatcher_->refresh(site_->host);
  const py::object verdict = watch.attr("finish")(wrap_all(results.tensors), results.unlisted, rebound);
  run.guard = guard_ = dispatcher_->make_guard(verdict.attr("checks"));
  run.refusal = verdict.attr("refusal").cast<std::string>();
  run.may_settle = verdict.attr("may_settle").cast<bool>();
  run.differentiable = verdict.attr("differentiable").cast<bool>();
  run.ignores_grad_mode = verdict.attr("ignores_grad_mode").cast<bool>();
  run.outputs = std::move(results.tensors);
  return run;
}

std::string PythonCall::location() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("kiln._guards.location").attr("users_line")().cast<std::string>();
}

void PythonCall::unlocked(c10::function_ref<void()> work) {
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

void PythonCall::warn(const std::string& message) { site_->host.attr("warn")(message); }

}  // namespace kiln::python
