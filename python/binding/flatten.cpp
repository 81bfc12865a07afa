#include "python/binding/flatten.h"

#include <kiln/error.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "python/binding/state_guard.h"
#include "python/binding/tree_names.h"

namespace kiln::python {
namespace {

using Kind = ir::Tree::Kind;

/// Also what ends a container that holds itself.
constexpr int kMaxDepth = 32;

std::optional<ir::Argument> plain_constant(py::handle value) {
  PyObject* object = value.ptr();
  if (object == Py_None) return ir::Argument{};
  if (PyBool_Check(object)) return ir::Argument{object == Py_True};
  if (PyFloat_CheckExact(object)) return ir::Argument{PyFloat_AS_DOUBLE(object)};
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return ir::Argument{number};
  } else if (PyUnicode_CheckExact(object)) {
    Py_ssize_t size = 0;
    if (const char* text = PyUnicode_AsUTF8AndSize(object, &size)) return ir::Argument{std::string(text, size)};
    PyErr_Clear();
  } else if (PyComplex_CheckExact(object)) {
    return ir::Argument{std::complex<double>(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object))};
  }
  return std::nullopt;
}

std::string type_of(py::handle value) { return records_module().attr("describe_type")(value).cast<std::string>(); }

py::object steal(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

bool mentions(const ir::Tree& tree, const std::string& type) {
  return tree.type == type ||
         std::ranges::any_of(tree.children, [&](const ir::Tree& child) { return mentions(child, type); });
}

std::size_t count_leaves(const ir::Tree& tree) {
  std::size_t count = tree.kind == Kind::Tensor ? 1 : 0;
  for (const ir::Tree& child : tree.children) count += count_leaves(child);
  return count;
}

std::string argument_type(std::size_t position) { return std::string(kArgumentType) + std::to_string(position); }

}  // namespace

ir::Tree positional_call(const Parameters& parameters, std::size_t count) {
  ir::Tree call{.kind = Kind::Call, .type = parameters.text, .keys = std::vector<ir::Argument>(count)};
  for (std::size_t position = 0; position < std::min(count, parameters.positional_count); ++position) {
    call.keys[position].value = parameters.names[position];
  }
  return call;
}

Parameters::Parameters(std::string text) : text(std::move(text)) {
  bool by_keyword = false;
  for (const auto part : std::views::split(this->text, ',')) {
    std::string name(part.begin(), part.end());
    if (name == "*") {
      by_keyword = true;
    } else {
      names.push_back(std::move(name));
      positional_count += by_keyword ? 0 : 1;
    }
  }
  for (std::size_t count = 0; count < tensor_calls.size(); ++count) {
    tensor_calls[count] = positional_call(*this, count);
    tensor_calls[count].children.resize(count);
  }
}

const ir::Tree& Flattener::describe_call(const Parameters& parameters, py::handle args, py::handle kwargs) {
  const std::span<PyObject* const> given(PySequence_Fast_ITEMS(args.ptr()), PyTuple_GET_SIZE(args.ptr()));
  if (PyDict_GET_SIZE(kwargs.ptr()) == 0 && given.size() < parameters.tensor_calls.size() &&
      std::ranges::all_of(given, is_plain_tensor)) {
    for (PyObject* tensor : given) add_tensor(tensor);
    return parameters.tensor_calls[given.size()];
  }

  ir::Tree& call = call_.emplace(positional_call(parameters, given.size()));
  add_children(call, args, 0);
  if (PyDict_GET_SIZE(kwargs.ptr()) != 0) {
    std::vector<std::pair<std::string, py::handle>> keywords;
    for (const auto [name, value] : py::reinterpret_borrow<py::dict>(kwargs)) {
      keywords.emplace_back(name.cast<std::string>(), value);
    }
    // Only `**kwargs` can see an order, so the others are put in the signature's.
    std::ranges::stable_sort(keywords, {},
                             [&](const auto& keyword) { return std::ranges::find(parameters.names, keyword.first); });
    for (auto& [name, value] : keywords) {
      call.keys.emplace_back().value = std::move(name);
      call.children.push_back(describe(value, 1));
    }
  }
  if (containers.size() > 1) {
    std::vector<PyObject*> addresses;
    addresses.reserve(containers.size());
    for (const py::object& container : containers) addresses.push_back(container.ptr());
    std::ranges::sort(addresses);
    if (std::ranges::adjacent_find(addresses) != addresses.end()) refuse("one list or dict in two places");
  }
  return call;
}

ir::Tree Flattener::describe_example(py::handle value) {
  takes_subclasses_ = true;
  ir::Tree tree = describe(value, 0);
  refuse_unlisted_example();
  return tree;
}

py::object Flattener::outputs_of(py::handle function, std::string parameters, const py::tuple& args,
                                 const py::dict& kwargs) {
  Flattener arguments;
  Flattener results(&arguments);
  arguments.takes_subclasses_ = results.takes_subclasses_ = true;
  arguments.describe_call(Parameters(std::move(parameters)), args, kwargs);
  const py::list before = arguments.contents();
  results.describe_result(function(*args, **kwargs), before);
  if (!results.unlisted.empty()) return py::none();
  return wrap_all(results.tensors);
}

void Flattener::refuse_unlisted_example() const {
  if (unlisted.empty()) return;
  throw NotTraceable("kiln: example_inputs cannot be recorded: it is given " + unlisted +
                     ", which a trace cannot stand for. Pass tensors, numbers, strings, and tuples, lists, dicts or "
                     "dataclasses of them.");
}

void Flattener::vary(const ArgumentNames& names) {
  if (names.empty() || !call_) return;
  std::size_t leaf = 0;
  for (std::size_t child = 0; child < call_->children.size(); ++child) {
    ir::Tree& argument = call_->children[child];
    if (is_constant_float(argument) && names.contains(argument_name(*call_, child))) {
      tensors.insert(tensors.begin() + leaf, tensor_holding(std::get<double>(argument.constant.value)));
      argument = {.kind = Kind::Tensor, .type = std::string(kFloatType)};
      varied.push_back({child, leaf});
    }
    leaf += count_leaves(argument);
  }
}

ir::Tree Flattener::describe_result(py::handle result, const py::list& before) {
  ir::Tree updates{.kind = Kind::Record, .type = std::string(kUpdatesType), .keys = {{std::string("result")}}};
  updates.children.push_back(describe(result, 0));
  const py::list after = arguments_->contents();
  for (std::size_t position = 0; position < after.size(); ++position) {
    if (same_value(before[position], after[position]) || mentions(updates, argument_type(position))) continue;
    updates.keys.push_back({"argument_" + std::to_string(position)});
    updates.children.push_back(describe(arguments_->containers[position], 0));
  }
  if (updates.children.size() == 1) return std::move(updates.children.front());
  for (std::size_t& node : container_nodes) ++node;
  return updates;
}

py::list Flattener::contents() const {
  py::list contents;
  for (const py::object& container : containers) contents.append(records_module().attr("contents")(container));
  return contents;
}

void Flattener::restore(const py::list& before) const {
  const py::list now = contents();
  for (std::size_t position = 0; position < containers.size(); ++position) {
    if (!same_value(before[position], now[position]))
      records_module().attr("restore")(containers[position], before[position]);
  }
}

ir::Tree Flattener::describe(py::handle value, int depth) {
  ++nodes_;
  ir::Tree tree;
  if (is_plain_tensor(value) || (takes_subclasses_ && is_tensor(value))) {
    add_tensor(value);
  } else if (auto constant = plain_constant(value)) {
    tree.kind = Kind::Constant;
    tree.constant = std::move(*constant);
  } else if (depth > kMaxDepth) {
    refuse("a container that holds itself or is nested too deeply");
  } else if (PyTuple_CheckExact(value.ptr())) {
    tree.kind = Kind::Tuple;
    add_children(tree, value, depth);
  } else if (PyList_CheckExact(value.ptr())) {
    tree.kind = Kind::List;
    note_container(tree, value);
    add_children(tree, steal(PyList_AsTuple(value.ptr())), depth);
  } else if (PyDict_CheckExact(value.ptr())) {
    tree.kind = Kind::Dict;
    note_container(tree, value);
    const py::object values = steal(PyDict_Values(value.ptr()));
    add_keys(tree, steal(PyDict_Keys(value.ptr())));
    add_children(tree, values, depth);
  } else {
    return describe_other(value, depth);
  }
  return tree;
}

ir::Tree Flattener::describe_other(py::handle value, int depth) {
  const py::object split = records_module().attr("split")(value);
  if (split.is_none()) {
    if (unlisted.empty()) refuse(type_of(value));
    return {};
  }
  ir::Tree tree{.kind = static_cast<Kind>(split.attr("kind").cast<int>()),
                .type = split.attr("type").cast<std::string>()};
  add_keys(tree, split.attr("keys"));
  if (tree.kind == Kind::Constant) {
    if (!tree.keys.empty()) tree.constant = std::move(tree.keys.front());
    tree.keys.clear();
    named.push_back(py::reinterpret_borrow<py::object>(value));
    return tree;
  }
  named.push_back(py::type::of(value));
  if (split.attr("mutable").cast<bool>()) note_container(tree, value);
  add_children(tree, split.attr("children"), depth);
  return tree;
}

void Flattener::add_tensor(py::handle tensor) {
  tensors.push_back(tensor_of(tensor));
  PyObject* const* attributes = _PyObject_GetDictPtr(tensor.ptr());
  if (attributes != nullptr && *attributes != nullptr && PyDict_GET_SIZE(*attributes) != 0) {
    tensor_attributes.push_back(py::reinterpret_borrow<py::dict>(*attributes));
  }
}

/// `sequence` is a tuple, or a list that nothing else refers to.
void Flattener::add_children(ir::Tree& tree, py::handle sequence, int depth) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence.ptr());
  tree.children.reserve(size);
  // Going on past a refusal finds out whether there are tensors, but must not go round a cycle again.
  for (Py_ssize_t position = 0; position < size && (unlisted.empty() || depth < 2); ++position) {
    tree.children.push_back(describe(PySequence_Fast_GET_ITEM(sequence.ptr(), position), depth + 1));
  }
}

void Flattener::add_keys(ir::Tree& tree, py::handle sequence) {
  for (const py::handle key : sequence) {
    if (auto constant = plain_constant(key)) {
      tree.keys.push_back(std::move(*constant));
    } else if (unlisted.empty()) {
      refuse("a dict whose key is " + type_of(key));
    }
  }
}

void Flattener::note_container(ir::Tree& tree, py::handle container) {
  containers.push_back(py::reinterpret_borrow<py::object>(container));
  if (arguments_ == nullptr) return;
  container_nodes.push_back(nodes_ - 1);
  const auto& given = arguments_->containers;
  const auto found = std::ranges::find_if(given, [&](const py::object& other) { return other.is(container); });
  if (found != given.end()) tree.type = argument_type(found - given.begin());
}

void Flattener::refuse(const std::string& what) {
  if (unlisted.empty()) unlisted = what;
}

}  // namespace kiln::python
