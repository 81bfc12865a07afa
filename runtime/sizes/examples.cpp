#include "runtime/sizes/examples.h"

#include <ATen/ops/full.h>
#include <kiln/error.h>

#include <algorithm>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

using Specs = std::vector<ir::InputSpec>;

std::vector<ir::Shape> choices_of_symbols(const ir::Trace& trace) {
  constexpr std::size_t kMostChoices = 16;
  std::vector<ir::Shape> choices(1);
  for (const ir::Symbol& symbol : trace.symbols) {
    choices[0].push_back(std::min(std::max<std::int64_t>(symbol.example, 2), symbol.highest));
  }
  for (std::size_t s = 0; s < trace.symbols.size() && choices.size() < kMostChoices; ++s) {
    if (trace.symbols[s].lowest > 1 || choices[0][s] == 1) continue;
    for (std::size_t i = 0, count = choices.size(); i < count; ++i) choices.emplace_back(choices[i])[s] = 1;
  }
  std::erase_if(choices, [&](const ir::Shape& symbols) { return ir::failed_condition(trace, symbols) != nullptr; });
  return choices;
}

std::vector<Specs> specs_to_warm(const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  if (trace.symbols.empty()) return {guarded.signature.inputs};
  std::vector<Specs> all;
  for (const ir::Shape& symbols : choices_of_symbols(trace)) {
    Specs& specs = all.emplace_back(guarded.signature.inputs);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      specs[i] = resized_spec(specs[i], ir::specialize(trace.sizes[trace.inputs[i]], symbols).value_or(specs[i].sizes));
    }
  }
  return all;
}

std::vector<at::Tensor> filled_inputs(const ir::Trace& trace, const Specs& specs, std::int64_t value) {
  std::vector<at::Tensor> inputs;
  for (const std::size_t first : first_positions(trace.inputs)) {
    const ir::InputSpec& spec = specs[first];
    if (first < inputs.size()) {
      inputs.push_back(inputs[first]);
      continue;
    }
    const auto options = c10::TensorOptions(static_cast<c10::ScalarType>(spec.dtype));
    inputs.push_back(
        at::full({ir::Layout{spec.sizes, spec.strides}.end()}, value, options).as_strided(spec.sizes, spec.strides));
  }
  return inputs;
}

}  // namespace

void warm_up_on_examples(const ir::GuardedTrace& guarded, c10::function_ref<void(std::vector<at::Tensor>)> warm_up) {
  const bool has_guards = std::ranges::any_of(guarded.trace.nodes, ir::is_value_guard);
  for (const Specs& specs : specs_to_warm(guarded)) {
    for (const std::int64_t value : {1, 0}) {
      try {
        warm_up(filled_inputs(guarded.trace, specs, value));
        if (!has_guards) break;
      } catch (const InputMismatch&) {
        continue;  // These values lead to a side that was not saved.
      } catch (const c10::Error&) {
        continue;  // The model rejects these values, as it may an index of 1 or a singular matrix.
      }
    }
  }
}

}  // namespace kiln::runtime
