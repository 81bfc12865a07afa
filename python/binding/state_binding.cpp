#include <kiln/error.h>
#include <pybind11/stl.h>

#include <istream>
#include <ostream>
#include <string>
#include <utility>

#include "python/binding/bindings.h"
#include "python/binding/file_stream.h"
#include "runtime/api/compact.h"
#include "runtime/api/saved_state.h"
#include "runtime/api/sessions.h"
#include "runtime/engine/layer_names.h"
#include "serialize/allowlist.h"
#include "serialize/appendix.h"
#include "serialize/contents.h"
#include "serialize/file.h"
#include "serialize/program/spelling.h"

namespace kiln::python {
namespace {

using serialize::State;
using serialize::UnlistedOps;

py::dict wrap_named(const serialize::NamedTensors& tensors) {
  py::dict dict;
  for (const auto& [name, tensor] : tensors) dict[py::str(name)] = wrap(tensor);
  return dict;
}

serialize::NamedTensors unwrap_named(const py::dict& dict) {
  serialize::NamedTensors tensors;
  for (const auto [name, tensor] : dict) tensors.emplace_back(name.cast<std::string>(), tensor_of(tensor));
  return tensors;
}

serialize::OpaqueOriginal opaque_original(std::string pickle, const py::list& tensors) {
  serialize::OpaqueOriginal original{.pickle = std::move(pickle)};
  for (const py::handle tensor : tensors) original.tensors.push_back(tensor_of(tensor));
  return original;
}

py::dict state_to_dict(const State& state) {
  const serialize::Contents contents = serialize::to_contents(state);
  py::dict dict;
  dict["kiln_format"] = contents.format;
  dict["program"] = contents.program;
  dict["state_dict"] = wrap_named(contents.state_dict);
  dict["constants"] = wrap_named(contents.constants);
  if (contents.original) {
    dict["original"] = py::bytes(contents.original->pickle);
    dict["original_tensors"] = wrap_all(contents.original->tensors);
  }
  return dict;
}

UnlistedOps unlisted_ops(bool trusted) { return trusted ? UnlistedOps::Accept : UnlistedOps::Refuse; }

template <typename Kind>
Kind part_of(const py::dict& saved, const std::string& key, const std::string& kind) {
  if (!saved.contains(key) || !py::isinstance<Kind>(saved[key.c_str()]))
    throw FormatError("kiln: the saved wrapper is damaged: its '" + key + "' is missing or is not a " + kind);
  return saved[key.c_str()];
}

State state_from_dict(const py::dict& dict, bool trusted) {
  serialize::Contents contents{.format = part_of<py::int_>(dict, "kiln_format", "int").cast<std::int64_t>(),
                               .program = part_of<py::str>(dict, "program", "str"),
                               .state_dict = unwrap_named(part_of<py::dict>(dict, "state_dict", "dict")),
                               .constants = unwrap_named(part_of<py::dict>(dict, "constants", "dict"))};
  if (dict.contains("original")) {
    contents.original = opaque_original(part_of<py::bytes>(dict, "original", "bytes"),
                                        part_of<py::list>(dict, "original_tensors", "list"));
  }
  return serialize::from_contents(std::move(contents), unlisted_ops(trusted));
}

/// Runs `use` on a stream over `file`. An error of the file's own takes the place of the one that it caused.
template <typename Use>
void through_stream(py::handle file, const Use& use) {
  FileBuffer buffer(file);
  std::iostream stream(&buffer);
  try {
    use(stream);
  } catch (const std::exception&) {
    buffer.rethrow();
    throw;
  }
  buffer.rethrow();
}

/// `file` is a path as bytes, or a file object.
void save_state(const State& state, py::handle file) {
  if (!py::isinstance<py::bytes>(file)) {
    through_stream(file, [&](std::ostream& stream) { serialize::save(state, stream); });
    return;
  }
  const std::filesystem::path path = file.cast<std::string>();
  const py::gil_scoped_release unlocked;
  serialize::save(state, path);
}

State load_state(py::handle file, bool trusted, bool has_original, bool map) {
  serialize::LoadOptions options{.backing = serialize::backing_for(map, has_original || trusted),
                                 .unlisted_ops = unlisted_ops(trusted)};
  if (has_original && !trusted) options.unlisted_ops = UnlistedOps::Drop;
  if (!py::isinstance<py::bytes>(file)) {
    State state;
    through_stream(file, [&](std::istream& stream) { state = serialize::load(stream, options); });
    return state;
  }
  const std::filesystem::path path = file.cast<std::string>();
  const py::gil_scoped_release unlocked;
  return serialize::load(path, options);
}

py::list table_rows(const State& state) {
  const py::object make_row = py::module_::import("kiln._C").attr("Row");
  py::list rows;
  for (const auto& row : state.tensors) rows.append(make_row(static_cast<int>(row.kind), row.name, wrap(row.tensor)));
  return rows;
}

/// As if the method were the whole model.
State of_method(const State& state, const std::string& method) {
  State own{state.options, state.name + "." + method, state.training, state.tensors};
  for (const auto& guarded : state.traces) {
    if (guarded->method == method) runtime::adopt_trace(own, state, *guarded, "");
  }
  return own;
}

py::object original_of(const State& state) {
  const auto [pickle, appendix] = serialize::split_original(state.original);
  const py::list tensors = state.original ? wrap_all(state.original->tensors) : py::list();
  return py::module_::import("kiln._C").attr("SavedOriginal")(py::bytes(pickle), py::bytes(appendix), tensors);
}

void set_original(State& state, const py::object& original) {
  const auto [pickle, appendix, tensors] = original.cast<std::tuple<py::bytes, py::bytes, py::list>>();
  const std::string bytes = serialize::join_original({std::string_view(pickle), std::string_view(appendix)});
  state.original.reset();
  if (!bytes.empty()) state.original = opaque_original(bytes, tensors);
}

}  // namespace

std::vector<serialize::TableEntry> table_from(const py::list& rows) {
  std::vector<serialize::TableEntry> table;
  for (const py::handle row : rows) {
    const auto [kind, name, tensor] = row.cast<std::tuple<int, std::string, py::object>>();
    table.push_back({static_cast<serialize::TableEntry::Kind>(kind), name, tensor_of(tensor)});
  }
  return table;
}

void bind_state(py::module_& module) {
  const py::object named_tuple = py::module_::import("collections").attr("namedtuple");
  module.attr("Row") = named_tuple("Row", "kind name tensor");
  module.attr("SavedOriginal") = named_tuple("SavedOriginal", "pickle appendix tensors");

  using serialize::spelling::kPrecisions;
  py::class_<Options>(module, "Options")
      .def(py::init<>())
      .def_readwrite("frozen_weights", &Options::frozen_weights)
      .def_readwrite("strict", &Options::strict)
      .def_readwrite("threads", &Options::threads)
      .def_readwrite("max_plans", &Options::max_plans)
      .def_readwrite("winograd", &Options::winograd)
      .def_readwrite("compile_on_call", &Options::compile_on_call)
      .def_property(
          "precision",
          [](const Options& options) {
            const std::string_view name = kPrecisions.at(static_cast<std::size_t>(options.precision));
            return options.precision == Precision::Full ? std::nullopt : std::optional(name);
          },
          [](Options& options, const std::optional<std::string>& name) {
            const auto* known = name ? std::ranges::find(kPrecisions, *name) : kPrecisions.begin();
            if (known == kPrecisions.end()) throw py::value_error("there is no precision " + name.value_or(""));
            options.precision = static_cast<Precision>(known - kPrecisions.begin());
          })
      .def_readwrite("full_precision", &Options::full_precision);

  py::class_<State>(module, "State")
      .def(py::init(
          [](std::string name, const Options& options) { return State{.options = options, .name = std::move(name)}; }))
      .def_readwrite("name", &State::name)
      .def_readwrite("options", &State::options)
      .def_readonly("training", &State::training)
      .def_property("rows", &table_rows, [](State& state, const py::list& rows) { state.tensors = table_from(rows); })
      .def_property("original", &original_of, &set_original)
      .def_readwrite("methods", &State::methods)
      .def_readwrite("generation", &State::generation)
      .def("of_method", &of_method)
      .def("separate_written_tensors", &runtime::separate_written_tensors)
      .def("make_compact", &runtime::make_compact)
      .def("refuse_if_compact",
           [](const State& state, const std::string& purpose) { runtime::refuse_if_compact(state.traces, purpose); })
      .def("check_layer_names",
           [](const State& state) { runtime::check_layer_names(state.options, runtime::weights_of(state.tensors)); })
      .def("drop_traces", [](State& state) { state.traces.clear(); })
      .def("warnings", &runtime::save_warnings)
      .def("to_dict", &state_to_dict)
      .def_static("from_dict", &state_from_dict, py::arg("contents"), py::kw_only(), py::arg("trusted"))
      .def("save", &save_state)
      .def_static("load", &load_state, py::arg("file"), py::kw_only(), py::arg("trusted"), py::arg("has_original"),
                  py::arg("mmap"));

  module.def("allow_op", &serialize::allow_op);
}

}  // namespace kiln::python
