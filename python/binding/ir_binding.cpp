#include <pybind11/complex.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <bit>

#include "compiler/ir/trace.h"
#include "python/binding/bindings.h"
#include "serialize/program/spelling.h"
#include "serialize/program/verify.h"

namespace kiln::python {
namespace {

namespace spelling = serialize::spelling;
using ir::Expression;
using std::int64_t;
using std::vector;

void bind_enum(py::module_& module, const char* name, std::span<const std::string_view> spellings) {
  py::list members;
  for (const std::string_view member : spellings) members.append(py::str(member).attr("upper")());
  module.attr(name) = py::module_::import("enum").attr("IntEnum")(name, members, py::arg("start") = 0);
}

Expression operation(std::string_view name, vector<Expression> operands) {
  const auto* found = std::ranges::find(spelling::kExpressionKinds, name);
  if (found == spelling::kExpressionKinds.end()) throw py::value_error("no such operation: " + std::string(name));
  return {static_cast<Expression::Kind>(found - spelling::kExpressionKinds.begin()), 0, std::move(operands)};
}

/// The captures take the rows of a table of their own, in order.
ir::Trace verified_trace(vector<ir::ValueId> inputs, const vector<ir::ValueId>& captures, vector<ir::TraceNode> nodes,
                         vector<ir::ValueId> outputs, vector<ir::Symbol> symbols, vector<vector<Expression>> sizes,
                         vector<Expression> conditions) {
  ir::Trace trace{std::move(inputs), {}, std::move(nodes), std::move(outputs), static_cast<ir::ValueId>(sizes.size())};
  for (const ir::ValueId id : captures)
    trace.captures.push_back({id, static_cast<ir::TensorId>(trace.captures.size())});
  if (!symbols.empty()) {
    trace.symbols = std::move(symbols);
    trace.sizes = std::move(sizes);
    trace.conditions = std::move(conditions);
  }
  serialize::verify(trace, captures.size());
  return trace;
}

}  // namespace

void bind_ir(py::module_& module) {
  bind_enum(module, "RowKind", spelling::kTableKinds);
  bind_enum(module, "TreeKind", spelling::kTreeKinds);
  py::class_<Expression>(module, "Expression")
      .def(py::init([](int64_t value) { return Expression{Expression::Kind::Constant, value}; }))
      .def(py::init([](double value) { return Expression{Expression::Kind::Real, std::bit_cast<int64_t>(value)}; }))
      .def(py::init(&operation))
      .def_static("symbol", [](int64_t number) { return Expression{Expression::Kind::Symbol, number}; });
  py::implicitly_convertible<py::int_, Expression>();
  py::implicitly_convertible<py::float_, Expression>();
  py::class_<ir::ValueRef>(module, "Value").def(py::init<ir::ValueId>()).def_readonly("id", &ir::ValueRef::id);
  py::class_<ir::Argument>(module, "Argument").def(py::init<decltype(ir::Argument::value)>());
  py::class_<ir::NamedArgument>(module, "NamedArgument").def(py::init<std::string, ir::Argument>());
  py::class_<ir::TraceNode>(module, "TraceNode")
      .def(py::init<std::string, vector<ir::NamedArgument>, vector<ir::Argument>>());
  py::class_<ir::Symbol>(module, "Symbol")
      .def(py::init<std::string, int64_t, int64_t, int64_t>())
      .def_readonly("name", &ir::Symbol::name)
      .def_readonly("lowest", &ir::Symbol::lowest)
      .def_readonly("highest", &ir::Symbol::highest)
      .def_readonly("example", &ir::Symbol::example);
  py::class_<ir::Trace>(module, "Trace")
      .def(py::init(&verified_trace), py::kw_only(), py::arg("inputs"), py::arg("captures"), py::arg("nodes"),
           py::arg("outputs"), py::arg("symbols"), py::arg("sizes"), py::arg("conditions"));
  module.attr("NO_LIMIT") = ir::Symbol::kNoLimit;
}

}  // namespace kiln::python
