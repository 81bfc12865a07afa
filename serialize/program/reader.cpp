#include <bit>
#include <charconv>

#include "serialize/program/field.h"
#include "serialize/program/json_limits.h"
#include "serialize/program/program.h"
#include "serialize/program/spelling.h"
#include "serialize/program/verify.h"

namespace kiln::serialize {
namespace {

std::int32_t read_id(const Field& field) { return field.integer<std::int32_t>(); }

/// A signature holds the sizes and strides of one call, in which the format would allow expressions too.
std::int64_t read_constant(const Field& field) {
  if (field.json().is_object()) field.fail_unknown("an expression");
  return field.integer<std::int64_t>();
}

double read_float(const Field& field) {
  const std::string& digits = field.text();
  double value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size()) field.fail("should spell a float");
  return value;
}

ir::Expression read_expression(const Field& field) {
  using Kind = ir::Expression::Kind;
  if (!field.json().is_object()) return {Kind::Constant, field.integer<std::int64_t>()};
  for (std::size_t number = 1; number < spelling::kExpressionKinds.size(); ++number) {
    const char* key = spelling::kExpressionKinds.at(number);
    if (!field.has(key)) continue;
    const auto kind = static_cast<Kind>(number);
    if (kind == Kind::Symbol) return {kind, field.member(key).integer<std::int64_t>()};
    if (kind == Kind::Real) return {kind, std::bit_cast<std::int64_t>(read_float(field.member(key)))};
    return {kind, 0, field.member(key).each(read_expression)};
  }
  field.fail_unknown("an expression");
}

ir::Argument read_tagged_argument(const Field& field) {
  if (field.has("value")) return {ir::ValueRef{read_id(field.member("value"))}};
  if (field.has("float")) return {read_float(field.member("float"))};
  if (field.has("complex")) {
    const Field parts = field.member("complex");
    return {std::complex<double>(read_float(parts.half(0)), read_float(parts.half(1)))};
  }
  if (field.has("bytes")) {
    const auto bytes = field.member("bytes").each([](const Field& byte) { return byte.integer<std::uint8_t>(); });
    return {std::string(bytes.begin(), bytes.end())};
  }
  if (!field.json().is_object()) return {field.integer<std::int64_t>()};
  return {read_expression(field)};
}

ir::Argument read_argument(const Field& field) {
  if (field.json().is_null()) return {};
  if (field.json().is_boolean()) return {field.boolean()};
  if (field.json().is_string()) return {field.text()};
  if (field.json().is_array()) return {field.each(read_argument)};
  return read_tagged_argument(field);
}

ir::DType read_dtype(const Field& field) {
  const auto dtype = ir::dtype_named(field.text());
  if (!dtype) field.fail_unknown("the dtype " + in_quotes(field.text()));
  return *dtype;
}

ir::Tree read_tree(const Field& field) {
  ir::Tree tree;
  tree.kind = field.member("kind").one_of<ir::Tree::Kind>(spelling::kTreeKinds);
  if (field.has("constant")) tree.constant = read_argument(field.member("constant"));
  if (field.has("type")) tree.type = field.member("type").text();
  if (field.has("keys")) tree.keys = field.member("keys").each(read_argument);
  if (field.has("children")) tree.children = field.member("children").each(read_tree);
  return tree;
}

ir::InputSpec read_input(const Field& field) {
  return {.dtype = read_dtype(field.member("dtype")),
          .sizes = field.member("sizes").each(read_constant),
          .strides = field.member("strides").each(read_constant)};
}

ir::InputOverlap read_overlap(const Field& field) {
  return {.input = read_id(field.member("input")),
          .earlier_input = read_id(field.member("earlier_input")),
          .byte_distance = read_constant(field.member("byte_distance"))};
}

std::vector<bool> read_modes(const Field& field) {
  std::vector<bool> training;
  for (const char mode : field.text()) {
    if (mode != 't' && mode != 'e') field.fail("should hold only 't' and 'e'");
    training.push_back(mode == 't');
  }
  return training;
}

ir::Signature read_signature(const Field& field) {
  return {.arguments = read_tree(field.member("arguments")),
          .inputs = field.member("inputs").each(read_input),
          .overlaps = field.member("overlaps").each(read_overlap),
          .training = read_modes(field.member("modes")),
          .default_dtype = read_dtype(field.member("default_dtype")),
          .distinct_inputs = field.has("distinct_inputs") ? field.member("distinct_inputs").each(read_id)
                                                          : std::vector<std::int32_t>(),
          .autocast = field.has("autocast") ? std::optional(read_dtype(field.member("autocast"))) : std::nullopt};
}

ir::NamedArgument read_named_argument(const Field& field) {
  return {field.half(0).text(), read_argument(field.half(1))};
}

ir::TraceNode read_node(const Field& field) {
  return {.op = field.member("op").text(),
          .arguments = field.member("arguments").each(read_named_argument),
          .results = field.member("results").each(read_argument),
          .grad_enabled = !field.has("grad_enabled") || field.member("grad_enabled").boolean()};
}

ir::Capture read_capture(const Field& field) {
  return {.value = read_id(field.member("value")), .tensor = read_id(field.member("tensor"))};
}

ir::Symbol read_symbol(const Field& field) {
  return {.name = field.member("name").text(),
          .lowest = field.member("lowest").integer<std::int64_t>(),
          .highest = field.member("highest").integer<std::int64_t>(),
          .example = field.member("example").integer<std::int64_t>()};
}

ir::Trace read_calls(const Field& field) {
  ir::Trace trace{.inputs = field.member("inputs").each(read_id),
                  .captures = field.member("captures").each(read_capture),
                  .nodes = field.member("nodes").each(read_node),
                  .outputs = field.member("outputs").each(read_id),
                  .value_count = read_id(field.member("value_count")),
                  .symbols = field.member("symbols").each(read_symbol)};
  if (!trace.symbols.empty()) {
    trace.sizes = field.member("sizes").each([](const Field& sizes) { return sizes.each(read_expression); });
    trace.conditions = field.member("conditions").each(read_expression);
  }
  if (field.has("confirmed")) {
    const Field confirmed = field.member("confirmed");
    trace.confirmed = confirmed.each([](const Field& values) { return values.each(read_constant); });
    // In memory, an empty list stands for the whole range.
    if (trace.confirmed.empty()) confirmed.fail("should list some sizes");
  }
  return trace;
}

std::shared_ptr<const ir::GuardedTrace> read_trace(const Field& field) {
  return std::make_shared<const ir::GuardedTrace>(
      ir::GuardedTrace{.signature = read_signature(field.member("signature")),
                       .trace = read_calls(field),
                       .results = read_tree(field.member("results")),
                       .differentiable = field.member("differentiable").boolean(),
                       .method = field.has("method") ? field.member("method").text() : ""});
}

TableEntry read_row(const Field& field) {
  return {.kind = field.member("kind").one_of<TableEntry::Kind>(spelling::kTableKinds),
          .name = field.member("name").text()};
}

Options read_options(const Field& field) {
  return {.frozen_weights = field.member("frozen_weights").boolean(),
          .strict = field.member("strict").boolean(),
          .threads = field.member("threads").integer<int>(),
          .max_plans = field.member("max_plans").integer<int>(),
          .winograd = !field.has("winograd") || field.member("winograd").boolean(),
          .compile_on_call = !field.has("compile_on_call") || field.member("compile_on_call").boolean(),
          .precision = field.has("precision") ? field.member("precision").one_of<Precision>(spelling::kPrecisions)
                                              : Precision::Full,
          .full_precision = field.has("full_precision")
                                ? field.member("full_precision").each([](const Field& name) { return name.text(); })
                                : std::vector<std::string>()};
}

Generation read_generation(const Field& field) {
  const auto integer = [&](const char* key) { return field.member(key).integer<std::int64_t>(); };
  return {.vocabulary = integer("vocabulary"),
          .cache_tensors = integer("cache_tensors"),
          .start_token = field.has("start_token") ? std::optional(integer("start_token")) : std::nullopt,
          .stop_tokens = field.member("stop_tokens").each([](const Field& id) { return id.integer<std::int64_t>(); }),
          .pad_token = integer("pad_token"),
          .min_new_tokens = integer("min_new_tokens"),
          .max_new_tokens = integer("max_new_tokens"),
          .max_length = integer("max_length"),
          .do_sample = field.member("do_sample").boolean(),
          .temperature = read_float(field.member("temperature")),
          .top_k = integer("top_k"),
          .top_p = read_float(field.member("top_p")),
          .repetition_penalty = read_float(field.member("repetition_penalty"))};
}

}  // namespace

Program read_program(std::string_view text) {
  check_json_limits(text);
  const auto document = nlohmann::json::parse(text);
  const Field root(document);

  Program program;
  State& state = program.state;
  state.written_by = {.kiln = root.member("written_by").member("kiln").text(),
                      .torch = root.member("written_by").member("torch").text()};
  state.name = root.member("name").text();
  state.options = read_options(root.member("options"));
  state.training = read_modes(root.member("modes"));
  state.tensors = root.member("tensors").each(read_row);
  state.traces = root.member("traces").each(read_trace);
  if (root.has("methods")) state.methods = root.member("methods").each([](const Field& name) { return name.text(); });
  if (root.has("generation")) state.generation = read_generation(root.member("generation"));
  program.requires_grad =
      root.member("tensors").each([](const Field& row) { return row.member("requires_grad").boolean(); });
  verify(state);
  return program;
}

}  // namespace kiln::serialize
