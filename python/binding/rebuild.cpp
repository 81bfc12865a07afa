#include <kiln/error.h>
#include <pybind11/complex.h>

#include <charconv>
#include <type_traits>
#include <utility>

#include "python/binding/flatten.h"
#include "python/binding/tree_names.h"

namespace kiln::python {
namespace {

py::object constant_value(const ir::Argument& constant) {
  return std::visit(
      []<typename T>(const T& value) -> py::object {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return py::none();
        } else if constexpr (std::is_same_v<T, ir::ValueRef> || std::is_same_v<T, ir::Argument::List> ||
                             std::is_same_v<T, ir::Expression>) {
          throw FormatError("a trace's result holds a constant that is not None, a number or a string");
        } else {
          return py::cast(value);
        }
      },
      constant.value);
}

class Rebuilder {
 public:
  Rebuilder(std::vector<at::Tensor> leaves, const Flattener& arguments, py::handle own_results)
      : leaves_(std::move(leaves)), arguments_(&arguments), own_results_(own_results) {}

  py::object build(const ir::Tree& tree) {
    const std::size_t node = next_node_++;
    py::object value = build_anew(tree);
    return own_results_ ? own_results_.attr("get")(node, value) : value;
  }

 private:
  py::object build_anew(const ir::Tree& tree) {
    using Kind = ir::Tree::Kind;
    if (tree.kind == Kind::Tensor) return wrap(std::move(leaves_.at(next_leaf_++)));
    if (tree.kind == Kind::Constant && tree.type.empty()) return constant_value(tree.constant);

    py::list children(tree.children.size());
    for (std::size_t position = 0; position < tree.children.size(); ++position) {
      children[position] = build(tree.children[position]);
    }
    if (tree.type.empty() && tree.kind == Kind::List) return children;
    if (tree.type.empty() && tree.kind == Kind::Tuple) return py::tuple(children);
    if (tree.type == kUpdatesType) return children[0];

    py::list keys;
    if (tree.kind == Kind::Constant) keys.append(constant_value(tree.constant));
    for (const ir::Argument& key : tree.keys) keys.append(constant_value(key));
    if (tree.type.empty() && tree.kind == Kind::Dict) {
      py::dict dict;
      for (std::size_t position = 0; position < keys.size(); ++position) dict[keys[position]] = children[position];
      return dict;
    }
    if (tree.type.starts_with(kArgumentType))
      return records_module().attr("refill")(argument(tree.type), keys, children);
    return records_module().attr("join")(static_cast<int>(tree.kind), tree.type, keys, children);
  }

  [[nodiscard]] const py::object& argument(const std::string& type) const {
    std::size_t position = arguments_->containers.size();
    std::from_chars(type.data() + kArgumentType.size(), type.data() + type.size(), position);
    if (position >= arguments_->containers.size()) {
      throw FormatError("a trace's result refers to an argument that its call does not have: " + type);
    }
    return arguments_->containers[position];
  }

  std::vector<at::Tensor> leaves_;
  std::size_t next_leaf_ = 0;
  std::size_t next_node_ = 0;
  const Flattener* arguments_;
  py::handle own_results_;
};

}  // namespace

py::object rebuild(const ir::Tree& tree, std::vector<at::Tensor> leaves, const Flattener& arguments,
                   py::handle own_results) {
  return Rebuilder(std::move(leaves), arguments, own_results).build(tree);
}

py::list tensors_in(py::handle value) {
  Flattener flattened;
  flattened.describe_example(value);
  return wrap_all(flattened.tensors);
}

py::object with_tensors(py::handle value, const py::list& tensors) {
  std::vector<at::Tensor> leaves;
  for (const py::handle tensor : tensors) leaves.push_back(tensor_of(tensor));
  return rebuild(Flattener().describe_example(value), std::move(leaves), Flattener());
}

}  // namespace kiln::python
