#include "tools/trace_text.h"

#include <c10/util/StringUtil.h>

#include <map>

#include "runtime/sizes/describe.h"
#include "serialize/support/text.h"

namespace kiln::tools {
namespace {

std::string value_text(ir::ValueId id) { return runtime::describe(ir::Argument{ir::ValueRef{id}}); }

/// One line of a trace's listing, and one box of its picture.
struct Statement {
  std::string text;
  std::vector<ir::ValueId> uses;
  std::vector<ir::ValueId> defines;
  bool is_op = false;
};

Statement statement_of(const ir::TraceNode& node, const ir::Trace& trace) {
  Statement statement{.is_op = true};
  std::vector<std::string> arguments;
  for (const ir::NamedArgument& argument : node.arguments) {
    ir::for_each_value(argument.value, [&](ir::ValueId id) { statement.uses.push_back(id); });
    arguments.push_back(argument.name + "=" + runtime::describe(argument.value, trace.symbols));
  }
  std::vector<std::string> results;
  for (const ir::Argument& result : node.results) {
    ir::for_each_value(result, [&](ir::ValueId id) { statement.defines.push_back(id); });
    results.push_back(runtime::describe(result));
  }
  statement.text = node.op + "(" + c10::Join(", ", arguments) + ")";
  if (!statement.defines.empty()) {
    statement.text = listed(results) + " = " + statement.text;
  } else if (!results.empty()) {
    statement.text = "guard " + statement.text + " == " + listed(results);
  }
  if (!node.grad_enabled) statement.text += " under no_grad";
  return statement;
}

std::vector<Statement> statements_of(const serialize::State& state, const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  std::vector<Statement> statements;
  const std::vector<std::string> inputs = runtime::leaf_names(guarded.signature.arguments);
  statements.reserve(inputs.size() + trace.nodes.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    statements.push_back(
        {.text = value_text(trace.inputs[i]) + " = input " + inputs[i] + ": " + runtime::describe_input(guarded, i),
         .defines = {trace.inputs[i]}});
  }
  for (const ir::Capture& capture : trace.captures) {
    const serialize::TableEntry& entry = state.tensors[capture.tensor];
    statements.push_back(
        {.text = value_text(capture.value) + " = weight " + entry.name + ": " + describe_tensor(entry.tensor),
         .defines = {capture.value}});
  }
  for (const ir::TraceNode& node : trace.nodes) statements.push_back(statement_of(node, trace));
  const std::vector<std::string> outputs = runtime::leaf_names(guarded.results);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    statements.push_back(
        {.text = "output " + outputs[i] + " = " + value_text(trace.outputs[i]), .uses = {trace.outputs[i]}});
  }
  return statements;
}

/// Graphviz reads backslash escapes and HTML entities inside a quoted label.
std::string graphviz_label(const std::string& text) {
  std::string label = "\"";
  for (const char c : serialize::printable(text)) {
    if (c == '"' || c == '\\') label += '\\';
    label += c;
    if (c == '&') label += "amp;";
  }
  return label + '"';
}

}  // namespace

std::string listed(const std::vector<std::string>& names) { return names.empty() ? "none" : c10::Join(", ", names); }

std::string describe_tensor(const at::Tensor& tensor) {
  return c10::str(ir::name_of(static_cast<ir::DType>(tensor.scalar_type())), "[", c10::Join(", ", tensor.sizes()), "]");
}

std::string trace_as_text(const serialize::State& state, std::size_t index) {
  std::string text = c10::str("trace ", index, ":\n");
  for (const Statement& statement : statements_of(state, *state.traces.at(index))) {
    text += "  " + serialize::printable(statement.text) + "\n";
  }
  return text;
}

std::string trace_as_graphviz(const serialize::State& state, std::size_t index) {
  std::string text = c10::str("digraph trace", index, " {\n");
  std::map<ir::ValueId, std::size_t> definitions;
  std::size_t box = 0;
  for (const Statement& statement : statements_of(state, *state.traces.at(index))) {
    text += c10::str("  n", box, " [shape=", statement.is_op ? "box" : "plain",
                     ", label=", graphviz_label(statement.text), "];\n");
    for (const ir::ValueId id : statement.uses) text += c10::str("  n", definitions.at(id), " -> n", box, ";\n");
    for (const ir::ValueId id : statement.defines) definitions.emplace(id, box);
    ++box;
  }
  return text + "}\n";
}

}  // namespace kiln::tools
