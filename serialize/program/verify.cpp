#include "serialize/program/verify.h"

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <utility>

#include "compiler/ir/open_sizes.h"
#include "serialize/support/errors.h"
#include "serialize/support/layout.h"
#include "serialize/support/limits.h"
#include "serialize/support/text.h"

namespace kiln::serialize {
namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw FormatError(std::string("its program is malformed: ") + otherwise);
}

template <typename Integer>
bool is_index(Integer index, std::size_t count) {
  return index >= 0 && std::cmp_less(index, count);
}

/// Its depth is within the limit on the program's nesting.
void verify_expression(const ir::Expression& expression, std::size_t symbol_count) {
  require(expression.operands.size() == ir::operand_count(expression.kind),
          "an expression has the wrong number of operands");
  require(expression.kind != ir::Expression::Kind::Symbol || is_index(expression.value, symbol_count),
          "an expression names a symbol that its trace lacks");
  for (const ir::Expression& operand : expression.operands) verify_expression(operand, symbol_count);
}

void verify_expressions(const ir::Argument& argument, std::size_t symbol_count) {
  if (const auto* expression = std::get_if<ir::Expression>(&argument.value)) {
    require(symbol_count > 0, "an expression stands where only a constant may");
    verify_expression(*expression, symbol_count);
  } else if (const auto* list = std::get_if<ir::Argument::List>(&argument.value)) {
    for (const ir::Argument& item : *list) verify_expressions(item, symbol_count);
  }
}

void verify_symbols(const ir::Trace& trace) {
  check_limit(trace.symbols.size(), limits::kSymbols, "symbols in a trace");
  for (const ir::Symbol& symbol : trace.symbols) {
    check_limit(symbol.name.size(), limits::kNameBytes, "bytes in a symbol's name");
    require(0 <= symbol.lowest && symbol.lowest <= symbol.example && symbol.example <= symbol.highest &&
                symbol.highest <= ir::Symbol::kNoLimit,
            "a symbol's range is not one of sizes that holds its example");
  }
  const auto verify_integers = [&](const std::vector<ir::Expression>& expressions) {
    for (const ir::Expression& expression : expressions) {
      verify_expression(expression, trace.symbols.size());
      require(!ir::is_real(expression), "a size or a condition is not an integer");
    }
  };
  require(std::cmp_equal(trace.sizes.size(), trace.value_count), "a trace with symbols lacks some values' sizes");
  for (const auto& sizes : trace.sizes) {
    check_limit(sizes.size(), limits::kRank, "dimensions in a tensor");
    verify_integers(sizes);
  }
  verify_integers(trace.conditions);

  std::vector<bool> is_given(trace.symbols.size());
  for (const ir::ValueId input : trace.inputs) {
    for (const ir::Expression& size : trace.sizes[input]) {
      if (const auto found = ir::solve(size, 0)) is_given[found->symbol] = true;
    }
  }
  require(std::ranges::find(is_given, false) == is_given.end(), "no input's size gives the value of a symbol");
  require(std::set(trace.inputs.begin(), trace.inputs.end()).size() == trace.inputs.size(),
          "a trace with symbols takes one tensor twice");
}

void verify_confirmed(const ir::Trace& trace) {
  check_limit(trace.confirmed.size(), limits::kConfirmedSizes, "confirmed sizes in a trace");
  require(trace.confirmed.empty() || !trace.symbols.empty(), "a trace without symbols lists confirmed sizes");
  const auto is_in_range = [](std::int64_t value, const ir::Symbol& symbol) {
    return symbol.lowest <= value && value <= symbol.highest;
  };
  for (const std::vector<std::int64_t>& values : trace.confirmed) {
    require(std::ranges::equal(values, trace.symbols, is_in_range),
            "a confirmed size does not give each symbol one value within its range");
  }
  require(std::ranges::adjacent_find(trace.confirmed, std::greater_equal()) == trace.confirmed.end(),
          "a trace's confirmed sizes are not in ascending order");
}

void verify_example(const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  std::vector<std::int64_t> examples;
  examples.reserve(trace.symbols.size());
  for (const ir::Symbol& symbol : trace.symbols) examples.push_back(symbol.example);
  for (std::size_t i = 0; i < trace.inputs.size(); ++i) {
    require(ir::specialize(trace.sizes[trace.inputs[i]], examples) == guarded.signature.inputs[i].sizes,
            "a signature's sizes are not those of its symbols' examples");
  }
}

void verify_constant(const ir::Argument& constant) {
  verify_expressions(constant, 0);
  ir::for_each_value(constant, [](ir::ValueId) { require(false, "a constant holds a tensor"); });
}

/// Returns the number of its tensors.
std::size_t verify_tree(const ir::Tree& tree) {
  using Kind = ir::Tree::Kind;
  const bool is_leaf = tree.kind == Kind::Tensor || tree.kind == Kind::Constant;
  const bool has_keys = tree.kind == Kind::Dict || tree.kind == Kind::Record || tree.kind == Kind::Call;
  require(!is_leaf || tree.children.empty(), "a tensor or a constant has children");
  require(tree.keys.size() == (has_keys ? tree.children.size() : 0), "a container's keys do not match its children");
  verify_constant(tree.constant);
  for (const ir::Argument& key : tree.keys) verify_constant(key);
  std::size_t count = tree.kind == Kind::Tensor ? 1 : 0;
  for (const ir::Tree& child : tree.children) count += verify_tree(child);
  return count;
}

void verify_signature(const ir::Signature& signature) {
  require(verify_tree(signature.arguments) == signature.inputs.size(), "a call's tensors do not match its inputs");
  for (const ir::InputSpec& input : signature.inputs) verify_layout({input.sizes, input.strides});
  for (const ir::InputOverlap& overlap : signature.overlaps) {
    require(is_index(overlap.input, signature.inputs.size()) && is_index(overlap.earlier_input, overlap.input),
            "an overlap names an input that the call lacks");
    require(overlap.byte_distance >= -limits::kElements && overlap.byte_distance <= limits::kElements,
            "overlapping inputs are too far apart");
  }
  for (const std::int32_t input : signature.distinct_inputs) {
    require(is_index(input, signature.inputs.size()), "an input that must be distinct is not among the call's");
  }
}

void verify_values(const ir::Trace& trace, std::size_t table_size) {
  std::vector<bool> defined(trace.value_count);
  const auto is_defined = [&](ir::ValueId id) {
    require(is_index(id, defined.size()), "a value's number is out of range");
    return static_cast<bool>(defined[id]);
  };
  const auto use = [&](ir::ValueId id) { require(is_defined(id), "a value is used before it is defined"); };
  const auto define = [&](ir::ValueId id) {
    require(!is_defined(id), "a value is defined twice");
    defined[id] = true;
  };

  for (const ir::ValueId input : trace.inputs) {
    if (!is_defined(input)) define(input);
  }
  for (const ir::Capture& capture : trace.captures) {
    require(is_index(capture.tensor, table_size), "a trace reads a tensor that the table lacks");
    define(capture.value);
  }
  for (const ir::TraceNode& node : trace.nodes) {
    check_limit(node.arguments.size(), limits::kArguments, "arguments of one op");
    std::set<std::string_view> names;
    for (const ir::NamedArgument& argument : node.arguments) {
      require(names.insert(argument.name).second, "an op is given one argument twice");
      ir::for_each_value(argument.value, use);
      verify_expressions(argument.value, trace.symbols.size());
    }
    for (const ir::Argument& result : node.results) {
      ir::for_each_value(result, define);
      verify_expressions(result, 0);
    }
  }
  for (const ir::ValueId output : trace.outputs) use(output);
}

void verify_modules(std::string_view name, std::set<std::string_view>& modules) {
  check_limit(std::ranges::count(name, '.'), limits::kModuleDepth, "dots in a tensor's name");
  for (std::size_t dot = name.rfind('.'); dot != std::string_view::npos; dot = name.rfind('.')) {
    name = name.substr(0, dot);
    if (!modules.insert(name).second) break;
  }
  check_limit(modules.size(), limits::kModules, "modules that hold tensors");
}

void verify_table(const std::vector<TableEntry>& table) {
  check_limit(table.size(), limits::kTensors, "tensors");
  std::set<std::string_view> names;
  std::set<std::string_view> modules;
  std::size_t name_bytes = 0;
  for (const TableEntry& entry : table) {
    check_limit(name_bytes += entry.name.size(), limits::kAllNameBytes, "bytes in its tensors' names");
    check_limit(entry.name.size(), limits::kNameBytes, "bytes in a tensor's name");
    if (!is_utf8(entry.name)) throw FormatError("the tensor name " + in_quotes(entry.name) + " is not UTF-8");
    if (!names.insert(entry.name).second) throw FormatError("it has two tensors named " + in_quotes(entry.name));
    verify_modules(entry.name, modules);
  }
}

void verify_methods(const State& state) {
  check_limit(state.methods.size(), limits::kMethods, "methods");
  const std::set<std::string_view> names(state.methods.begin(), state.methods.end());
  require(names.size() == state.methods.size(), "it lists a method twice");
  for (const std::string_view name : names) {
    check_limit(name.size(), limits::kNameBytes, "bytes in a method's name");
    require(!name.empty() && name != "forward" && !name.starts_with('_'), "a method's name is not allowed");
  }
  for (const auto& guarded : state.traces)
    require(guarded->method.empty() || names.contains(guarded->method), "a trace is of a method that is not listed");
}

void verify_generation(const State& state, const Generation& generation) {
  require(generation.vocabulary > 0, "its vocabulary is empty");
  require(generation.cache_tensors > 0, "its cache has no tensor");
  require(generation.min_new_tokens >= 0 && generation.max_new_tokens >= 0 && generation.max_length >= 0,
          "a limit of its generation is negative");
  for (const auto& guarded : state.traces) {
    const std::vector<ir::InputSpec>& inputs = guarded->signature.inputs;
    if (!guarded->method.starts_with("generate.")) continue;
    require(inputs.size() >= 2 && inputs[0].sizes.size() == 2, "a trace for generation takes no ids");
    require(!guarded->trace.outputs.empty(), "a trace for generation returns nothing");
    require(guarded->trace.symbols.empty() || !guarded->trace.confirmed.empty(),
            "a trace for generation does not list its sizes");
    if (guarded->method == Generation::kEncode) continue;
    require(std::ssize(inputs) - 2 >= generation.cache_tensors, "a step of its generation does not take the cache");
    for (std::int64_t i = 0; i < generation.cache_tensors; ++i)
      require(inputs[2 + i].sizes.size() == 4, "a tensor of its cache does not have four dimensions");
  }
}

}  // namespace

void verify(const ir::Trace& trace, std::size_t table_size) {
  verify_values(trace, table_size);
  if (!trace.symbols.empty()) verify_symbols(trace);
  verify_confirmed(trace);
}

void verify(const State& state) {
  require(state.options.threads >= 0, "its number of threads is negative");
  require(state.options.max_plans >= 1, "its max_plans is zero or negative");
  verify_table(state.tensors);
  std::size_t nodes = 0;
  std::size_t values = 0;
  for (const auto& guarded : state.traces) {
    const ir::Trace& trace = guarded->trace;
    require(trace.value_count >= 0, "a trace has a negative number of values");
    check_limit(nodes += trace.nodes.size(), limits::kNodes, "ops in its traces");
    check_limit(values += trace.value_count, limits::kValues, "values in its traces");
    verify_signature(guarded->signature);
    require(trace.inputs.size() == guarded->signature.inputs.size(), "a trace's inputs do not match its signature");
    require(verify_tree(guarded->results) == trace.outputs.size(), "a trace's outputs do not match its results");
    verify(trace, state.tensors.size());
    if (!trace.symbols.empty()) verify_example(*guarded);
  }
  verify_methods(state);
  if (state.generation) verify_generation(state, *state.generation);
}

}  // namespace kiln::serialize
