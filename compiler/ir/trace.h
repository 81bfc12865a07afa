#pragma once

#include <complex>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "compiler/ir/expression.h"

namespace kiln::ir {

/// A tensor of a Trace, numbered from 0. Each is defined once: an in-place op defines a new one for its result.
using ValueId = std::int32_t;
/// A row of the wrapper's table of parameters, buffers and constants.
using TensorId = std::int32_t;

struct ValueRef {
  ValueId id = 0;
  bool operator==(const ValueRef&) const = default;
};

/// An argument or result of an ATen call. The op's schema says how to read it: dtypes, devices, layouts and memory
/// formats are strings ("float32", "cpu", "strided", "channels_last"), a number where the schema wants a tensor is a
/// wrapped number (the 2 of Python's `x + 2`), and `monostate` is None or an undefined tensor. An `Expression`
/// stands for a number, in a trace that has symbols.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, std::int64_t, double, std::complex<double>, std::string, ValueRef, List,
               Expression>
      value;
  bool operator==(const Argument&) const = default;
};

struct NamedArgument {
  std::string name;
  Argument value;
  bool operator==(const NamedArgument&) const = default;
};

struct TraceNode {
  /// With its overload, where that has a name: "aten::add.Tensor", "aten::relu".
  std::string op;
  /// The recorder lists every argument of the schema, in order. A loaded node may lack some that have defaults.
  std::vector<NamedArgument> arguments;
  /// One for each return of the schema. A `ValueRef` defines that value. Anything else, such as the number that `item`
  /// gave, is a value guard: the nodes after it hold only where the op gives the same again.
  std::vector<Argument> results;
  /// False inside a `no_grad` block that the model itself opened.
  bool grad_enabled = true;
  bool operator==(const TraceNode&) const = default;
};

/// A tensor that the model read without being given it or making it.
struct Capture {
  ValueId value = 0;
  TensorId tensor = 0;
  bool operator==(const Capture&) const = default;
};

/// The ATen calls of one run, in order and unoptimised. This is what is saved.
struct Trace {
  /// One for each tensor of the call. An id repeats where the same tensor was passed twice.
  std::vector<ValueId> inputs;
  std::vector<Capture> captures;
  std::vector<TraceNode> nodes;
  std::vector<ValueId> outputs;
  ValueId value_count = 0;
  /// Empty but for a trace that serves a range of sizes.
  std::vector<Symbol> symbols;
  /// With symbols: each tensor's sizes, by ValueId.
  std::vector<std::vector<Expression>> sizes;
  /// With symbols: the trace holds only for values that leave none of these 0.
  std::vector<Expression> conditions;
  /// With symbols: unless this is empty, the trace holds only for these values of them. They are sorted.
  std::vector<std::vector<std::int64_t>> confirmed;
  bool operator==(const Trace&) const = default;
};

/// Calls `visit(ValueId)` for each tensor in `argument`, in order.
template <typename Visit>
void for_each_value(const Argument& argument, const Visit& visit) {
  if (const auto* ref = std::get_if<ValueRef>(&argument.value)) {
    visit(ref->id);
  } else if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) for_each_value(item, visit);
  }
}

}  // namespace kiln::ir
