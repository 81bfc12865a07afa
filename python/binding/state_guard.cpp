#include "python/binding/state_guard.h"

#include <algorithm>
#include <bit>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>

namespace kiln::python {
namespace {

thread_local const CallFacts* current_facts = nullptr;

/// A number that changes with every write to `dict`, or 0 where Python keeps none that can be trusted.
std::uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

std::uint64_t dict_writes = 0;
/// The dicts of the latest writes, each at its write's number modulo the size. They may have been freed since.
std::array<const PyObject*, 256> written_dicts;

/// Makes each write to `dict` count in `dict_writes`. False where Python cannot be relied on to report them.
bool count_writes(PyObject* dict) {
  static const int watcher = PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* written, PyObject*, PyObject*) {
    if (event != PyDict_EVENT_DEALLOCATED) written_dicts[dict_writes++ % written_dicts.size()] = written;
    return 0;
  });
  // Python 3.13.0 does not report a write to an object's attributes.
  const bool reports_all = Py_Version < 0x030D0000 || Py_Version >= 0x030D01F0;
  if (watcher >= 0 && reports_all && PyDict_Watch(watcher, dict) == 0) return true;
  PyErr_Clear();
  return false;
}

bool same_items(PyObject* sequence, PyObject* tuple) {
  const Py_ssize_t size = PyTuple_GET_SIZE(tuple);
  if (PySequence_Fast_GET_SIZE(sequence) != size) return false;
  return std::ranges::equal(
      std::span(PySequence_Fast_ITEMS(sequence), size), std::span(PySequence_Fast_ITEMS(tuple), size),
      [](PyObject* first, PyObject* second) { return first == second || same_value(first, second); });
}

bool same_optional(PyObject* first, PyObject* second) {
  return first == second || (first != nullptr && second != nullptr && same_value(first, second));
}

bool contains(PyObject* set, PyObject* key) {
  const int found = PySet_Contains(set, key);
  if (found < 0) throw py::error_already_set();
  return found == 1;
}

bool same_by_lookup(const check::Entries& entries) {
  for (const py::handle key : py::handle(entries.keys)) {
    if (!same_optional(PyDict_GetItem(entries.mapping, key.ptr()), PyDict_GetItem(entries.expected, key.ptr()))) {
      return false;
    }
  }
  return true;
}

bool same_in_order(const check::Entries& entries) {
  const bool every_key = entries.inverted && PySet_GET_SIZE(entries.keys) == 0;
  Py_ssize_t position = 0;
  Py_ssize_t expected_position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  PyObject* expected_key = nullptr;
  PyObject* expected_value = nullptr;
  while (PyDict_Next(entries.mapping, &position, &key, &value) != 0) {
    if (!every_key && contains(entries.keys, key) == entries.inverted) continue;
    if (PyDict_Next(entries.expected, &expected_position, &expected_key, &expected_value) == 0) return false;
    if (!same_value(key, expected_key) || !same_value(value, expected_value)) return false;
  }
  return PyDict_Next(entries.expected, &expected_position, &expected_key, &expected_value) == 0;
}

bool passes(const check::Entries& entries) {
  const std::uint64_t version = version_of(entries.mapping);
  if (version != 0 && version == entries.version) return true;
  const bool few_keys = !entries.inverted && PySet_GET_SIZE(entries.keys) < PyDict_GET_SIZE(entries.mapping);
  if (!(few_keys ? same_by_lookup(entries) : same_in_order(entries))) return false;
  entries.version = version;
  return true;
}

bool passes(const check::Instance& instance) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(instance.value)) != instance.type) return false;
  PyObject** attributes = _PyObject_GetDictPtr(instance.value);
  return attributes == nullptr || *attributes == instance.attributes;
}

bool passes(const check::Items& list) { return same_items(list.items, list.expected); }

bool passes(const check::Cell& cell) { return same_optional(PyCell_GET(cell.cell), cell.expected); }

bool passes(const check::Function& function) {
  return PyFunction_GET_CODE(function.function) == function.code &&
         same_optional(PyFunction_GET_DEFAULTS(function.function), function.defaults) &&
         PyFunction_GET_KW_DEFAULTS(function.function) == function.keyword_defaults;
}

/// Sparse and nested tensors have no strides, and a subclass may keep its sizes in Python.
bool has_plain_layout(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

std::vector<std::int64_t> layout_of(const at::Tensor& tensor) {
  if (!has_plain_layout(tensor)) return {};
  std::vector<std::int64_t> layout = tensor.sizes().vec();
  layout.insert(layout.end(), tensor.strides().begin(), tensor.strides().end());
  return layout;
}

bool passes(const check::Metadata& metadata) {
  const at::Tensor& tensor = *metadata.tensor;
  if (tensor.dtype() != metadata.dtype || tensor.key_set() != metadata.keys) return false;
  if (metadata.with_requires_grad && tensor.requires_grad() != metadata.requires_grad) return false;
  if (metadata.layout.empty()) return layout_of(tensor).empty();
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  if (2 * sizes.size() != metadata.layout.size()) return false;
  std::int64_t difference = 0;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    difference |= (sizes[d] ^ metadata.layout[d]) | (strides[d] ^ metadata.layout[sizes.size() + d]);
  }
  return difference == 0;
}

/// Takes over `result`, which is null where the probe raised an error.
bool probe_gave(PyObject* result, PyObject* expected) {
  if (const auto value = py::reinterpret_steal<py::object>(result)) return same_value(value, expected);
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw py::error_already_set();
  PyErr_Clear();
  return false;
}

bool passes(const check::Probe& probe) {
  if (probe.empty_set != nullptr) return PySet_GET_SIZE(probe.empty_set) == 0;
  return (probe.ambient && current_facts == nullptr) || probe_gave(PyObject_CallNoArgs(probe.read), probe.expected);
}

bool passes(const check::InputProbe& probe) {
  return current_facts == nullptr ||
         probe_gave(PyObject_CallOneArg(probe.read, wrap_all(current_facts->inputs).ptr()), probe.expected);
}

bool passes(const check::CallProbe& probe) {
  if (current_facts == nullptr) return true;
  const std::array call{current_facts->args.ptr(), current_facts->kwargs.ptr()};
  return probe_gave(PyObject_Vectorcall(probe.read, call.data(), call.size(), nullptr), probe.expected);
}

std::array<bool, 4> autograd_flags(const at::Tensor& tensor) {
  const bool is_leaf = !tensor.requires_grad() || tensor.is_leaf();
  const bool keeps_gradient = is_leaf || tensor.retains_grad();
  return {tensor.requires_grad(), is_leaf, keeps_gradient && tensor.grad().defined(), tensor.is_inference()};
}

bool passes(const check::InputFlags& inputs) {
  return current_facts == nullptr || std::ranges::equal(current_facts->inputs, inputs.flags, {}, autograd_flags);
}

bool passes(const check::InputIs& input) {
  return current_facts == nullptr || (input.position < current_facts->inputs.size() &&
                                      current_facts->inputs[input.position].is_same(*input.tensor));
}

bool passes(const check::InputsAreNot& held) {
  return current_facts == nullptr || std::ranges::none_of(current_facts->inputs, [&](const at::Tensor& input) {
           return std::ranges::binary_search(held.tensors, input.unsafeGetTensorImpl());
         });
}

bool passes(const check::InputsLack& lack) {
  if (current_facts == nullptr) return true;
  for (const py::dict& attributes : current_facts->input_attributes) {
    for (const auto attribute : attributes) {
      if (lack.names == nullptr || contains(lack.names, attribute.first.ptr())) return false;
    }
  }
  return true;
}

bool passes(const check::PositionalCount& positional) {
  return current_facts == nullptr || std::cmp_equal(PyTuple_GET_SIZE(current_facts->args.ptr()), positional.count);
}

bool passes_any(const check::Any& any) {
  return std::visit([](const auto& one) { return passes(one); }, any);
}

void add_addresses(const check::Any& any, std::vector<const void*>& addresses) {
  if (const auto* metadata = std::get_if<check::Metadata>(&any)) {
    addresses.insert(addresses.end(), {metadata->tensor, metadata->layout.data()});
  } else if (const auto* instance = std::get_if<check::Instance>(&any)) {
    addresses.insert(addresses.end(), {instance->value, static_cast<void*>(_PyObject_GetDictPtr(instance->value))});
  } else if (const auto* function = std::get_if<check::Function>(&any)) {
    addresses.push_back(static_cast<void*>(&reinterpret_cast<PyFunctionObject*>(function->function)->func_defaults));
  } else if (const auto* probe = std::get_if<check::Probe>(&any); probe != nullptr && probe->empty_set != nullptr) {
    addresses.push_back(probe->empty_set);
  }
}

check::Any parse_check(py::handle source) {
  const std::string_view kind = Py_TYPE(source.ptr())->tp_name;
  // The check keeps its fields alive.
  const auto field = [&](const char* name) { return source.attr(name).ptr(); };
  const auto optional = [&](const char* name) { return field(name) == Py_None ? nullptr : field(name); };
  const auto flag = [&](const char* name) { return source.attr(name).cast<bool>(); };
  if (kind == "Entries") return check::Entries{field("mapping"), field("expected"), field("keys"), flag("inverted")};
  if (kind == "Instance") return check::Instance{field("value"), field("cls"), field("attributes")};
  if (kind == "Items") return check::Items{field("items"), field("expected")};
  if (kind == "Cell")
    return check::Cell{field("cell"),
                       py::len(field("expected")) == 0 ? nullptr : PyTuple_GetItem(field("expected"), 0)};
  if (kind == "Function")
    return check::Function{field("function"), field("code"), optional("defaults"), optional("keyword_defaults")};
  if (kind == "Probe") return check::Probe{field("read"), field("expected"), flag("ambient"), optional("empty_set")};
  if (kind == "InputIs")
    return check::InputIs{source.attr("position").cast<std::size_t>(), &tensor_of(field("tensor"))};
  if (kind == "InputProbe") return check::InputProbe{field("read"), field("expected")};
  if (kind == "CallProbe") return check::CallProbe{field("read"), field("expected")};
  if (kind == "InputsLack") return check::InputsLack{optional("names")};
  if (kind == "InputsAreNot") {
    check::InputsAreNot held;
    for (const py::handle tensor : py::handle(field("tensors")))
      held.tensors.push_back(tensor_of(tensor).unsafeGetTensorImpl());
    std::ranges::sort(held.tensors);
    return held;
  }
  if (kind == "Metadata") {
    const at::Tensor& tensor = tensor_of(field("tensor"));
    return check::Metadata{&tensor,
                           tensor.dtype(),
                           tensor.key_set(),
                           layout_of(tensor),
                           flag("with_requires_grad"),
                           tensor.requires_grad()};
  }
  if (kind == "InputFlags" && current_facts != nullptr) {
    check::InputFlags inputs;
    for (const at::Tensor& input : current_facts->inputs) inputs.flags.push_back(autograd_flags(input));
    return inputs;
  }
  if (kind == "PositionalCount" && current_facts != nullptr)
    return check::PositionalCount{py::len(current_facts->args)};
  throw py::type_error("not a check that can be made here: " + std::string(kind));
}

}  // namespace

CallScope::CallScope(const CallFacts* facts) : outer_(std::exchange(current_facts, facts)) {}

CallScope::~CallScope() { current_facts = outer_; }

bool same_value(py::handle first, py::handle second) {
  if (first.is(second)) return true;
  PyTypeObject* type = Py_TYPE(first.ptr());
  if (type != Py_TYPE(second.ptr())) return false;
  if (type == &PyFloat_Type) {
    return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(first.ptr())) ==
           std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(second.ptr()));
  }
  if (type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type) return first.equal(second);
  const std::string_view name = type->tp_name;
  if (type == &PyTuple_Type || name == "torch.Size") return same_items(first.ptr(), second.ptr());
  return name == "torch.device" && first.equal(second);
}

StateGuard::Checks::Checks(py::tuple source, std::vector<check::Any> all)
    : source(std::move(source)), all(std::move(all)) {
  for (const check::Any& any : this->all) {
    const auto* entries = std::get_if<check::Entries>(&any);
    const auto* metadata = std::get_if<check::Metadata>(&any);
    if (entries != nullptr && count_writes(entries->mapping)) {
      watched.push_back(entries);
    } else if (metadata == nullptr || !metadata->is_left_out) {
      add_addresses(unwatched.emplace_back(any), addresses);
    }
  }
  std::ranges::sort(watched, {}, &check::Entries::mapping);
}

bool StateGuard::Checks::watched_dicts_hold() const {
  const auto all_pass = [](const auto& checks) {
    return std::ranges::all_of(checks, [](const check::Entries* entries) { return passes(*entries); });
  };
  const std::uint64_t writes = dict_writes;
  // A loop at a script's top level writes to the model's globals between any two calls, and to few other dicts.
  if (writes_seen && writes - *writes_seen <= std::min(written_dicts.size(), watched.size())) {
    for (std::uint64_t write = *writes_seen; write < writes; ++write) {
      const PyObject* dict = written_dicts[write % written_dicts.size()];
      if (!all_pass(std::ranges::equal_range(watched, dict, {}, &check::Entries::mapping))) return false;
    }
  } else if (!all_pass(watched)) {
    return false;
  }
  writes_seen = writes;
  return true;
}

StateGuard::StateGuard(const py::list& checks) {
  std::vector<check::Any> all;
  all.reserve(checks.size());
  for (const py::handle source : checks) all.push_back(parse_check(source));
  checks_ = std::make_shared<const Checks>(py::tuple(checks), std::move(all));
}

void StateGuard::leave_out(std::span<const at::Tensor> tensors) {
  if (!checks_) return;
  std::unordered_set<const c10::TensorImpl*> known;
  for (const at::Tensor& tensor : tensors) known.insert(tensor.unsafeGetTensorImpl());
  std::vector<check::Any> all = checks_->all;
  for (check::Any& any : all) {
    if (auto* metadata = std::get_if<check::Metadata>(&any)) {
      metadata->is_left_out = !metadata->with_requires_grad && known.contains(metadata->tensor->unsafeGetTensorImpl());
    }
  }
  checks_ = std::make_shared<const Checks>(checks_->source, std::move(all));
}

void StateGuard::follow_new_weights(const py::list& checks) {
  if (!checks_) return;
  std::vector<check::Any> all = checks_->all;
  for (std::size_t position = 0; position < checks.size(); ++position) {
    const py::object source = checks[position];
    if (position == all.size()) {
      all.push_back(parse_check(source));
    } else if (auto* metadata = std::get_if<check::Metadata>(&all[position])) {
      // What it expects is what the recorded run saw.
      metadata->tensor = &tensor_of(source.attr("tensor"));
    } else if (!source.is(checks_->source[position])) {
      all[position] = parse_check(source);
    }
  }
  checks_ = std::make_shared<const Checks>(py::tuple(checks), std::move(all));
}

void StateGuard::set_companions(const py::object& lock, const py::dict& own_results) {
  if (!lock.is_none()) lock_ = lock;
  if (!own_results.empty()) own_results_ = own_results;
}

bool StateGuard::holds() const {
  const std::shared_ptr<const Checks> checks = checks_;
  if (!checks) return false;
  for (const void* address : checks->addresses) __builtin_prefetch(address);
  if (!checks->watched_dicts_hold() || !std::ranges::all_of(checks->unwatched, passes_any)) return false;
  is_stale_ = false;
  // Where another thread has put other weights in, the caller's captures may still be the old ones.
  return checks == checks_;
}

std::vector<std::size_t> StateGuard::failing() const {
  const std::shared_ptr<const Checks> checks = checks_;
  std::vector<std::size_t> positions;
  for (std::size_t position = 0; checks && position < checks->all.size(); ++position) {
    if (!passes_any(checks->all[position])) positions.push_back(position);
  }
  return positions;
}

int StateGuard::traverse(visitproc visit, void* arg) const {
  if (checks_) Py_VISIT(checks_->source.ptr());
  Py_VISIT(own_results_.ptr());
  return 0;
}

void StateGuard::retire() {
  is_retired_ = true;
  checks_.reset();
  own_results_ = py::object();
}

}  // namespace kiln::python
