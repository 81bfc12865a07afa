#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "python/binding/flatten.h"
#include "python/binding/state_guard.h"
#include "python/binding/varying_floats.h"
#include "runtime/api/saved_state.h"

namespace kiln::python {

struct CallSite;

/// The part of a Python wrapper that every call passes through. What is rare it leaves to its Python subclass, `Host`
/// in kiln/_wrapper/host.py, which is the `host` of each member here. Every member needs the GIL.
class Dispatcher {
 public:
  /// `loaded_checks` say for how long the traces in `state` are worth saving again, where there is an original.
  Dispatcher(const serialize::State& state, bool has_original, const py::list& loaded_checks,
             const runtime::Commons& commons);

  /// `module` is the wrapper, where this is its `__call__` and so must run its hooks, and otherwise None.
  py::object call(py::handle host, py::handle module, py::handle args, py::handle kwargs);
  /// As the engine's. It gives None where no plan serves the call.
  py::object call_compiled(const py::tuple& args, const py::dict& kwargs);
  /// Follows code of the model's that no trace is made of, such as another method. `reason` is a clause for the report.
  py::object follow(const std::string& reason, const py::object& code, const py::tuple& args, const py::dict& kwargs);
  /// Hands `use` a call on these arguments that the user has not made.
  void with_example(const py::tuple& args, const py::dict& kwargs, c10::function_ref<void(runtime::Call&)> use);
  serialize::State snapshot();

  /// Takes the host's account of the original's tensors, modes and parameters. Its tensors and children stand while
  /// `table_checks` hold, and the rest while `checks` do.
  void bind(const py::list& rows, std::vector<bool> training, std::string parameters, bool hooked,
            const py::list& checks, const py::list& table_checks);
  /// Asks the host for a new account where the last one no longer stands. Returns whether it had to.
  bool refresh(py::handle host);
  /// Whether a call has gone on with an outdated table, as it may where it is likely to fall back.
  [[nodiscard]] bool has_put_off_refresh() const { return put_off_refresh_; }
  [[nodiscard]] std::uint64_t bindings_made() const { return bindings_made_; }
  /// Has the traces follow weights that were replaced and are no rows. Returns whether one did.
  bool follow_replaced_constants();
  /// Call it before each trace. It retires the guards that have kept replaced weights alive since the one before.
  void retire_replaced_guards();

  /// The guard of a trace. It follows weights that are replaced.
  std::shared_ptr<StateGuard> make_guard(const py::list& checks);
  int traverse(visitproc visit, void* arg) const;
  void clear();

  /// A run at new sizes has left the paths that are known, so the next one is watched in full.
  bool has_met_new_path = false;
  /// The last watched run with gradients enabled ran a backward pass.
  bool goes_backward = false;

  /// Each call is first offered to the host's `adapt`, which gives `NotImplemented` for those that it leaves.
  bool has_adapter = false;

  runtime::Engine& engine() { return engine_; }

 private:
  struct Binding {
    std::shared_ptr<StateGuard> guard;
    std::shared_ptr<StateGuard> table_guard;
    std::vector<bool> training;
    Parameters parameters;
    bool hooked;
  };

  py::object call_as_bound(py::handle host, py::handle module, py::handle args, py::handle kwargs);
  /// A guard whose objects the garbage collector finds through this one.
  std::shared_ptr<StateGuard> collectable_guard(const py::list& checks);
  [[nodiscard]] std::vector<std::shared_ptr<StateGuard>> trace_guards() const;
  /// Has the engine serve the call, with the floats in `varying` as inputs.
  py::object serve(CallSite& site, const Binding& binding, const ArgumentNames& varying);
  /// Serves it again with constants for the floats whose values the original turns out to need.
  py::object serve_with_varying(CallSite& site, const Binding& binding, const ArgumentNames& varying);
  /// Without an original: tries each way in which the stored traces take floats.
  py::object serve_as_stored(const CallSite& site, const Binding& binding);
  py::object fall_back(const CallSite& site, const std::string& reason);
  py::object follow_unlisted(const CallSite& site, const std::string& reason);

  std::vector<std::weak_ptr<StateGuard>> guards_;
  std::vector<std::weak_ptr<StateGuard>> trace_guards_;
  /// A call keeps the one that it began with.
  std::shared_ptr<const Binding> binding_;
  /// For what is followed without a signature, by the reason.
  std::map<std::string, follow::Pace> paces_;
  /// The last call ran the original because it cannot be traced, and was not recorded.
  bool keeps_falling_back_ = false;
  bool put_off_refresh_ = false;
  std::uint64_t bindings_made_ = 0;
  VaryingFloats floats_;
  runtime::Engine engine_;
  /// As `varying_floats_of` gives them, or empty with an original; and the one that served the last call.
  std::vector<ArgumentNames> stored_floats_;
  std::size_t last_stored_floats_ = 0;
};

}  // namespace kiln::python
