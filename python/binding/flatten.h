#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"
#include "python/binding/torch_bridge.h"
#include "python/binding/varying_floats.h"

namespace kiln::python {

/// The parameters of the original, by which a call's arguments get their names and their order.
struct Parameters {
  /// From text such as "x,mask,*,scale", in which those after the star are given by keyword only.
  explicit Parameters(std::string text);

  std::string text;
  std::vector<std::string> names;
  std::size_t positional_count = 0;
  /// The Trees of the commonest calls, which give that many tensors by position and nothing else.
  std::array<ir::Tree, 4> tensor_calls;
};

/// The Tree of a call that gives `count` arguments by position, without its children.
ir::Tree positional_call(const Parameters& parameters, std::size_t count);

/// Takes nested Python values apart into Trees and tensors.
class Flattener {
 public:
  Flattener() = default;
  /// For results. An argument's container that turns up again is described as that one, with the contents it has now.
  explicit Flattener(const Flattener* arguments) : arguments_(arguments) {}

  /// A value of an example call or of its result, in which a tensor may be of any class.
  ir::Tree describe_example(py::handle value);
  /// Calls `function`, and gives the tensors that a trace of the call has as its outputs, or None where no Tree can
  /// hold its result. A tensor may be of any class.
  static py::object outputs_of(py::handle function, std::string parameters, const py::tuple& args,
                               const py::dict& kwargs);
  /// Throws `NotTraceable` if anything is `unlisted`.
  void refuse_unlisted_example() const;
  /// The Tree lives as long as this object and `parameters` do.
  const ir::Tree& describe_call(const Parameters& parameters, py::handle args, py::handle kwargs);
  /// Turns those of the call's floats that have these names into 0-d tensors, in its Tree and among `tensors`.
  void vary(const ArgumentNames& names);
  /// A result, together with those of the arguments' containers that differ from `before`, their earlier `contents`.
  ir::Tree describe_result(py::handle result, const py::list& before);

  /// What each of `containers` holds now.
  [[nodiscard]] py::list contents() const;
  /// Gives them what `contents` returned earlier.
  void restore(const py::list& before) const;

  struct VariedFloat {
    /// Among the call's children, and among `tensors`.
    std::size_t child;
    std::size_t leaf;
  };
  std::vector<VariedFloat> varied;
  /// The leaves of the trees, in order.
  std::vector<at::Tensor> tensors;
  /// The `__dict__` of each of those that has attributes of its own.
  std::vector<py::dict> tensor_attributes;
  /// The lists, dicts and other containers met that could be changed, in order.
  std::vector<py::object> containers;
  /// For a result, beside `containers`: each one's number among the Tree's nodes, depth first.
  std::vector<std::size_t> container_nodes;
  /// The classes and constants met that a Tree only names.
  std::vector<py::object> named;
  /// The first thing met that no Tree can hold, such as "an object of type set". The trees are then of no use.
  std::string unlisted;

 private:
  ir::Tree describe(py::handle value, int depth);
  ir::Tree describe_other(py::handle value, int depth);
  void add_tensor(py::handle tensor);
  void add_children(ir::Tree& tree, py::handle sequence, int depth);
  void add_keys(ir::Tree& tree, py::handle sequence);
  void note_container(ir::Tree& tree, py::handle container);
  void refuse(const std::string& what);

  const Flattener* arguments_ = nullptr;
  std::optional<ir::Tree> call_;
  std::size_t nodes_ = 0;
  bool takes_subclasses_ = false;
};

/// The Python value of a result tree. Containers among the call's `arguments` that the original changed are changed
/// again. `own_results`, if given, is a dict from a node's number to the model's own container that stands there.
py::object rebuild(const ir::Tree& tree, std::vector<at::Tensor> leaves, const Flattener& arguments,
                   py::handle own_results = {});

/// The tensors inside `value`, in the order of a trace's inputs and outputs; and `value` with others in their places.
py::list tensors_in(py::handle value);
py::object with_tensors(py::handle value, const py::list& tensors);

}  // namespace kiln::python
