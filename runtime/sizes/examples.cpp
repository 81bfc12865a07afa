#include "runtime/sizes/examples.h"

#include <ATen/ops/full.h>
#include <kiln/error.h>

#include <algorithm>
#include <functional>
#include <map>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

using Specs = std::vector<ir::InputSpec>;

constexpr std::size_t kMostChoices = 16;

/// One for each way to have sizes below 2, which is the example where that is confirmed. The largest way comes first.
std::vector<ir::Shape> confirmed_choices(const ir::Trace& trace) {
  std::map<ir::Shape, const ir::Shape*, std::greater<>> by_small_sizes;
  for (const ir::Shape& values : trace.confirmed) {
    ir::Shape capped = values;
    for (std::int64_t& value : capped) value = std::min<std::int64_t>(value, 2);
    const ir::Shape*& choice = by_small_sizes[capped];
    if (choice == nullptr || std::ranges::equal(values, trace.symbols, {}, {}, &ir::Symbol::example)) choice = &values;
  }
  std::vector<ir::Shape> choices;
  for (const auto& [capped, values] : by_small_sizes) {
    if (choices.size() < kMostChoices) choices.push_back(*values);
  }
  return choices;
}

std::vector<ir::Shape> choices_in_ranges(const ir::Trace& trace) {
  std::vector<ir::Shape> choices(1);
  for (const ir::Symbol& symbol : trace.symbols) {
    choices[0].push_back(std::min(std::max<std::int64_t>(symbol.example, 2), symbol.highest));
  }
  for (std::size_t s = 0; s < trace.symbols.size() && choices.size() < kMostChoices; ++s) {
    if (trace.symbols[s].lowest > 1 || choices[0][s] == 1) continue;
    for (std::size_t i = 0, count = choices.size(); i < count; ++i) choices.emplace_back(choices[i])[s] = 1;
  }
  return choices;
}

std::vector<Specs> specs_to_warm(const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  if (trace.symbols.empty()) return {guarded.signature.inputs};
  std::vector<Specs> all;
  for (const ir::Shape& symbols : trace.confirmed.empty() ? choices_in_ranges(trace) : confirmed_choices(trace)) {
    if (ir::failed_condition(trace, symbols) != nullptr) continue;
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
