#include "tests/fuzz/targets.h"

#include <kiln/error.h>

#include <sstream>

#include "compiler/ir/internal_error.h"
#include "compiler/ir/open_sizes.h"
#include "runtime/generate/language_model.h"
#include "serialize/file.h"
#include "serialize/program/program.h"
#include "serialize/zip/writer.h"
#include "tools/npy.h"

namespace kiln::fuzz {
namespace {

template <typename Parse>
auto unless_refused(const Parse& parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const FormatError&) {
    return std::nullopt;
  }
}

/// As a call does before it runs any op, at both ends of the ranges.
void use_expressions(const ir::Trace& trace) {
  for (const auto end : {&ir::Symbol::lowest, &ir::Symbol::highest}) {
    std::vector<std::int64_t> values;
    values.reserve(trace.symbols.size());
    for (const ir::Symbol& symbol : trace.symbols) values.push_back(symbol.*end);
    if (const ir::Expression* failed = ir::failed_condition(trace, values)) ir::spell(*failed, trace.symbols);
    for (const auto& sizes : trace.sizes) ir::specialize(sizes, values);
    for (const ir::TraceNode& node : trace.nodes) ir::specialize(node, values);
  }
}

/// As a generator does before it runs any op.
void use_generation(const serialize::State& state) {
  std::optional<generate::LanguageModel> model;
  try {
    model.emplace(state.name, state.generation, state.traces);
  } catch (const Error&) {
    return;
  }
  for (const std::int64_t cached : {std::int64_t{0}, model->largest_capacity() - 1}) {
    const auto [tokens, capacity] = model->next_block(cached, model->largest_capacity() - cached);
    ir::check(tokens > 0 && cached + tokens <= capacity, "a block does not fit its cache");
  }
  if (model->has_encoder()) std::ignore = model->padded_length(model->longest_prompt());
}

}  // namespace

bool zip(std::string_view bytes) {
  std::istringstream stream{std::string(bytes)};
  const auto state = unless_refused([&] { return serialize::load(stream); });
  if (!state) return false;
  for (const serialize::TableEntry& entry : state->tensors) {
    const at::Tensor& tensor = entry.tensor;
    const ir::Layout layout{tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset()};
    ir::check(layout.end() * tensor.itemsize() <= tensor.storage().nbytes(), "a tensor reaches past its storage");
  }
  return true;
}

bool pickle(std::string_view bytes) {
  std::string file;
  serialize::ZipWriter writer([&](std::string_view part) { file += part; });
  writer.add("data.pkl", bytes);
  for (const char* storage : {"data/0", "data/1", "data/2", "data/3"}) writer.add(storage, std::string(16, '\0'));
  writer.finish();
  return zip(file);
}

bool program(std::string_view bytes) {
  const auto parsed = unless_refused([&] { return serialize::read_program(bytes); });
  if (!parsed) return false;
  for (const auto& guarded : parsed->state.traces) use_expressions(guarded->trace);
  if (parsed->state.generation) use_generation(parsed->state);
  const std::string written = serialize::write_program(parsed->state);
  ir::check(serialize::write_program(serialize::read_program(written).state) == written,
            "a program changed on re-saving");
  return true;
}

bool npy(std::string_view bytes) {
  const auto array = unless_refused([&] { return tools::parse_npy(bytes); });
  if (!array) return false;
  const auto saved = [](const at::Tensor& tensor) {
    std::string file;
    tools::write_npy(tensor, [&](std::string_view part) { file += part; });
    return file;
  };
  const at::Tensor again = tools::parse_npy(saved(*array));
  ir::check(again.sizes() == array->sizes() && again.dtype() == array->dtype() && saved(again) == saved(*array),
            "an array changed on re-saving");
  return true;
}

}  // namespace kiln::fuzz
