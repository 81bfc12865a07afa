#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "python/binding/code_path.h"
#include "python/binding/torch_bridge.h"
#include "runtime/engine/call.h"

namespace kiln::python {

/// What a guard may know of the call that asks it.
struct CallFacts {
  std::span<const at::Tensor> inputs;
  py::handle args;
  py::handle kwargs;
  std::span<const py::dict> input_attributes;
};

/// Makes `facts` those of this thread's call. With null, as while saving, the checks about the caller pass.
class CallScope {
 public:
  explicit CallScope(const CallFacts* facts);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

 private:
  const CallFacts* outer_;
};

/// Whether no code could tell the two apart, short of `is`: the same object, or equal immutable values.
bool same_value(py::handle first, py::handle second);

/// The checks of kiln/_guards/checks.py, in the form in which they are run. The objects are borrowed from that file's.
namespace check {

struct Entries {
  PyObject* mapping;
  PyObject* expected;
  PyObject* keys;
  bool inverted;
  /// Of `mapping`, when it last passed.
  mutable std::uint64_t version = 0;
};
struct Instance {
  PyObject* value;
  PyObject* type;
  PyObject* attributes;
};
struct Items {
  PyObject* items;
  PyObject* expected;
};
struct Cell {
  PyObject* cell;
  PyObject* expected;
};
struct Function {
  PyObject* function;
  PyObject* code;
  PyObject* defaults;
  PyObject* keyword_defaults;
};
struct Metadata {
  const at::Tensor* tensor;
  caffe2::TypeMeta dtype;
  c10::DispatchKeySet keys;
  /// Its sizes, then its strides.
  std::vector<std::int64_t> layout;
  bool with_requires_grad;
  bool requires_grad;
  /// The engine checks the same.
  bool is_left_out = false;
};
struct Probe {
  PyObject* read;
  PyObject* expected;
  bool ambient;
  /// Or null.
  PyObject* empty_set;
};
struct InputFlags {
  std::vector<std::array<bool, 4>> flags;
};
struct InputIs {
  std::size_t position;
  const at::Tensor* tensor;
};
struct InputsAreNot {
  /// Sorted.
  std::vector<const c10::TensorImpl*> tensors;
};
struct InputsLack {
  /// Null stands for every name.
  PyObject* names;
};
struct InputProbe {
  PyObject* read;
  PyObject* expected;
};
struct CallProbe {
  PyObject* read;
  PyObject* expected;
};
struct PositionalCount {
  std::size_t count;
};

using Any = std::variant<Entries, Instance, Items, Cell, Function, Metadata, Probe, InputFlags, InputIs, InputsAreNot,
                         InputsLack, InputProbe, CallProbe, PositionalCount>;

}  // namespace check

/// Assumptions about Python state. Every member needs the GIL.
class StateGuard final : public runtime::HostGuard {
 public:
  explicit StateGuard(const py::list& checks);
  StateGuard(const StateGuard&) = delete;
  StateGuard& operator=(const StateGuard&) = delete;

  [[nodiscard]] bool holds() const override;
  [[nodiscard]] bool holds_for_the_model() const override {
    const CallScope no_call(nullptr);
    return holds();
  }
  [[nodiscard]] bool may_hold() const override { return checks_ && checks_->watched_dicts_hold(); }
  [[nodiscard]] bool is_retired() const override { return is_retired_; }
  /// The positions of the checks that do not hold.
  [[nodiscard]] std::vector<std::size_t> failing() const;

  /// Drops the checks of these tensors' dtypes, devices, sizes and strides, which the caller makes from now on.
  void leave_out(std::span<const at::Tensor> tensors);

  /// The checks as Python gave them. Empty once it is retired.
  [[nodiscard]] py::tuple checks() const { return checks_ ? checks_->source : py::tuple(); }
  /// Takes the same checks, and perhaps more after them, with other weights in place of some.
  void follow_new_weights(const py::list& checks);

  /// What a compiled call needs beside the plan: the lock that the recorded run took, or None, and the `own_results` of
  /// `rebuild`.
  void set_companions(const py::object& lock, const py::dict& own_results);
  /// These two are null where there is none.
  [[nodiscard]] const py::object& lock() const { return lock_; }
  [[nodiscard]] const py::object& own_results() const { return own_results_; }

  /// What was found of the watched run, which holds for any other that keeps to its path.
  struct Precedent {
    CodePath path;
    bool differentiable = false;
    bool ignores_grad_mode = false;
    std::vector<std::int32_t> distinct_inputs;
  };
  std::optional<Precedent> precedent;

  /// Whether it has failed to hold ever since this was last asked.
  bool stayed_stale() { return std::exchange(is_stale_, true); }

  int traverse(visitproc visit, void* arg) const;
  /// Lets go of every object. It never holds again.
  void retire();

 private:
  struct Checks {
    Checks(py::tuple source, std::vector<check::Any> all);

    py::tuple source;
    std::vector<check::Any> all;
    /// Those on dicts that report their writes, in the order of the dicts' addresses.
    std::vector<const check::Entries*> watched;
    /// Those that can fail without a write to such a dict. They are copies, so that they lie side by side.
    std::vector<check::Any> unwatched;
    /// What `unwatched` will read, to be fetched all at once: the kernels have pushed it out of the caches.
    std::vector<const void*> addresses;
    /// How many writes to guarded dicts there had been when `watched` last passed.
    mutable std::optional<std::uint64_t> writes_seen;

    [[nodiscard]] bool watched_dicts_hold() const;
  };

  /// A probe may let another thread run, which may replace these, so whoever reads them takes a reference.
  std::shared_ptr<const Checks> checks_;
  py::object lock_;
  py::object own_results_;
  mutable bool is_stale_ = false;
  std::atomic<bool> is_retired_ = false;
};

}  // namespace kiln::python
