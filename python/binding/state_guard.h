#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "python/binding/torch_bridge.h"
#include "runtime/call.h"

namespace kiln::python {

/// What a guard may know of the call that asks it.
struct CallFacts {
  std::span<const at::Tensor> inputs;
  std::size_t positional_count = 0;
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
};
struct Probe {
  PyObject* read;
  PyObject* expected;
  bool ambient;
};
struct InputFlags {
  std::vector<std::array<bool, 4>> flags;
};
struct InputIs {
  std::size_t position;
  const at::Tensor* tensor;
};
struct InputsLack {
  /// Null stands for every name.
  PyObject* names;
};
struct InputProbe {
  PyObject* read;
  PyObject* expected;
};
struct PositionalCount {
  std::size_t count;
};

using Any = std::variant<Entries, Instance, Items, Cell, Function, Metadata, Probe, InputFlags, InputIs, InputsLack,
                         InputProbe, PositionalCount>;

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
  /// The positions of the checks that do not hold.
  [[nodiscard]] std::vector<std::size_t> failing() const;

  /// Drops the checks of these tensors' dtypes, devices, sizes and strides, which the caller makes from now on.
  void leave_out(std::span<const at::Tensor> tensors);

  /// The one reference that it owns, for the garbage collector. Null after `clear`.
  [[nodiscard]] PyObject* referent() const { return source_.ptr(); }
  /// Lets go of every object. It never holds again.
  void clear();

 private:
  [[nodiscard]] bool watched_dicts_hold() const;

  py::object source_;
  std::vector<check::Any> checks_;
  /// Those on dicts that report their writes, in the order of the dicts' addresses.
  std::vector<const check::Entries*> watched_;
  /// Those that can fail without a write to such a dict. They are copies, so that they lie side by side.
  std::vector<check::Any> unwatched_;
  /// What `unwatched_` will read, to be fetched all at once: the kernels have pushed it out of the caches.
  std::vector<const void*> addresses_;
  /// How many writes to guarded dicts there had been when `watched_` last passed.
  mutable std::optional<std::uint64_t> dict_writes_;
};

}  // namespace kiln::python
