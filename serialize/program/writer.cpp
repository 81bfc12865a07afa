#include <torch/version.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "compiler/ir/text.h"
#include "serialize/program/json_limits.h"
#include "serialize/program/program.h"
#include "serialize/program/spelling.h"
#include "serialize/program/verify.h"
#include "serialize/support/errors.h"
#include "serialize/support/text.h"

namespace kiln::serialize {
namespace {

using nlohmann::json;

template <typename Items, typename Write>
json write_each(const Items& items, const Write& write) {
  json list = json::array();
  for (const auto& item : items) list.push_back(write(item));
  return list;
}

/// As text, since JSON has no NaN or infinity and many parsers lose the sign of zero. It reads back exactly.
std::string write_float(double value) { return ir::to_text(ir::Number(value)); }

json write_expression(const ir::Expression& expression) {
  using Kind = ir::Expression::Kind;
  const char* key = spelling::kExpressionKinds.at(static_cast<std::size_t>(expression.kind));
  if (expression.kind == Kind::Constant) return expression.value;
  if (expression.kind == Kind::Symbol) return {{key, expression.value}};
  if (expression.kind == Kind::Real) return {{key, write_float(std::bit_cast<double>(expression.value))}};
  return {{key, write_each(expression.operands, write_expression)}};
}

json write_expressions(const std::vector<ir::Expression>& list) { return write_each(list, write_expression); }

json write_symbol(const ir::Symbol& symbol) {
  return {{"name", symbol.name}, {"lowest", symbol.lowest}, {"highest", symbol.highest}, {"example", symbol.example}};
}

json write_argument(const ir::Argument& argument);

struct ArgumentWriter {
  json operator()(std::monostate /*none*/) const { return nullptr; }
  json operator()(bool value) const { return value; }
  json operator()(std::int64_t value) const { return value; }
  json operator()(double value) const { return {{"float", write_float(value)}}; }
  json operator()(std::complex<double> value) const {
    return {{"complex", json::array({write_float(value.real()), write_float(value.imag())})}};
  }
  json operator()(const std::string& value) const {
    if (is_utf8(value)) return value;
    return {{"bytes", write_each(value, [](char byte) { return static_cast<unsigned char>(byte); })}};
  }
  json operator()(ir::ValueRef ref) const { return {{"value", ref.id}}; }
  json operator()(const ir::Argument::List& list) const { return write_each(list, write_argument); }
  json operator()(const ir::Expression& expression) const { return write_expression(expression); }
};

json write_argument(const ir::Argument& argument) { return std::visit(ArgumentWriter{}, argument.value); }

json write_tree(const ir::Tree& tree) {
  json object = {{"kind", spelling::kTreeKinds.at(static_cast<std::size_t>(tree.kind))}};
  if (tree.constant.value.index() != 0) object["constant"] = write_argument(tree.constant);
  if (!tree.type.empty()) object["type"] = tree.type;
  if (!tree.keys.empty()) object["keys"] = write_each(tree.keys, write_argument);
  if (!tree.children.empty()) object["children"] = write_each(tree.children, write_tree);
  return object;
}

json write_input(const ir::InputSpec& input) {
  return {{"dtype", ir::name_of(input.dtype)}, {"sizes", input.sizes}, {"strides", input.strides}};
}

json write_overlap(const ir::InputOverlap& overlap) {
  return {{"input", overlap.input}, {"earlier_input", overlap.earlier_input}, {"byte_distance", overlap.byte_distance}};
}

std::string write_modes(const std::vector<bool>& training) {
  std::string modes;
  for (const bool trains : training) modes += trains ? 't' : 'e';
  return modes;
}

json write_signature(const ir::Signature& signature) {
  json object = {{"arguments", write_tree(signature.arguments)},
                 {"inputs", write_each(signature.inputs, write_input)},
                 {"overlaps", write_each(signature.overlaps, write_overlap)},
                 {"modes", write_modes(signature.training)},
                 {"default_dtype", ir::name_of(signature.default_dtype)}};
  if (!signature.distinct_inputs.empty()) object["distinct_inputs"] = signature.distinct_inputs;
  if (signature.autocast) object["autocast"] = ir::name_of(*signature.autocast);
  return object;
}

json write_named_argument(const ir::NamedArgument& argument) {
  return json::array({argument.name, write_argument(argument.value)});
}

json write_node(const ir::TraceNode& node) {
  json object = {{"op", node.op},
                 {"arguments", write_each(node.arguments, write_named_argument)},
                 {"results", write_each(node.results, write_argument)}};
  if (!node.grad_enabled) object["grad_enabled"] = false;
  return object;
}

json write_capture(const ir::Capture& capture) { return {{"value", capture.value}, {"tensor", capture.tensor}}; }

json write_trace(const std::shared_ptr<const ir::GuardedTrace>& guarded) {
  const ir::Trace& trace = guarded->trace;
  json object = {{"symbols", write_each(trace.symbols, write_symbol)},
                 {"signature", write_signature(guarded->signature)},
                 {"value_count", trace.value_count},
                 {"inputs", trace.inputs},
                 {"captures", write_each(trace.captures, write_capture)},
                 {"nodes", write_each(trace.nodes, write_node)},
                 {"outputs", trace.outputs},
                 {"results", write_tree(guarded->results)},
                 {"differentiable", guarded->differentiable}};
  if (!guarded->method.empty()) object["method"] = guarded->method;
  if (!trace.symbols.empty()) {
    object["sizes"] = write_each(trace.sizes, write_expressions);
    object["conditions"] = write_expressions(trace.conditions);
    if (!trace.confirmed.empty()) object["confirmed"] = trace.confirmed;
  }
  return object;
}

json write_row(const TableEntry& entry) {
  return {{"name", entry.name},
          {"kind", spelling::kTableKinds.at(static_cast<std::size_t>(entry.kind))},
          {"requires_grad", entry.tensor.defined() && entry.tensor.requires_grad()}};
}

json write_options(const Options& options) {
  json object = {{"frozen_weights", options.frozen_weights},
                 {"strict", options.strict},
                 {"threads", options.threads},
                 {"max_plans", options.max_plans},
                 {"winograd", options.winograd}};
  if (!options.compile_on_call) object["compile_on_call"] = false;
  if (options.precision != Precision::Full)
    object["precision"] = spelling::kPrecisions.at(static_cast<std::size_t>(options.precision));
  if (!options.full_precision.empty()) object["full_precision"] = options.full_precision;
  return object;
}

json write_generation(const Generation& generation) {
  json object = {{"vocabulary", generation.vocabulary},
                 {"cache_tensors", generation.cache_tensors},
                 {"stop_tokens", generation.stop_tokens},
                 {"pad_token", generation.pad_token},
                 {"min_new_tokens", generation.min_new_tokens},
                 {"max_new_tokens", generation.max_new_tokens},
                 {"max_length", generation.max_length},
                 {"do_sample", generation.do_sample},
                 {"temperature", write_float(generation.temperature)},
                 {"top_k", generation.top_k},
                 {"top_p", write_float(generation.top_p)},
                 {"repetition_penalty", write_float(generation.repetition_penalty)}};
  if (generation.start_token) object["start_token"] = *generation.start_token;
  return object;
}

}  // namespace

std::string write_program(const State& state) {
  verify(state);
  json program = {{"written_by", {{"kiln", KILN_VERSION}, {"torch", TORCH_VERSION}}},
                  {"name", state.name},
                  {"options", write_options(state.options)},
                  {"modes", write_modes(state.training)},
                  {"tensors", write_each(state.tensors, write_row)},
                  {"traces", write_each(state.traces, write_trace)}};
  if (!state.methods.empty()) program["methods"] = state.methods;
  if (state.generation) program["generation"] = write_generation(*state.generation);
  std::string text;
  try {
    text = program.dump();
  } catch (const json::type_error&) {
    throw FormatError("the name of the model, or of one of its ops or types, is not UTF-8");
  }
  check_json_limits(text);
  return text;
}

}  // namespace kiln::serialize
