#include "runtime/generate/language_model.h"

#include <kiln/error.h>

#include "compiler/ir/expression.h"
#include "serialize/support/limits.h"

namespace kiln::generate {
namespace {

using serialize::Generation;

/// One size of one input, in each call that the trace serves.
std::vector<std::int64_t> sizes_served(const ir::GuardedTrace& guarded, std::size_t input, std::size_t dimension) {
  const ir::Trace& trace = guarded.trace;
  if (trace.symbols.empty()) return {guarded.signature.inputs[input].sizes[dimension]};
  std::vector<std::int64_t> sizes;
  sizes.reserve(trace.confirmed.size());
  for (const ir::Shape& symbols : trace.confirmed)
    sizes.push_back(ir::evaluate(trace.sizes[trace.inputs[input]].at(dimension), symbols).value_or(0));
  return sizes;
}

}  // namespace

LanguageModel::LanguageModel(const std::string& name, const std::optional<Generation>& generation,
                             std::span<const std::shared_ptr<const ir::GuardedTrace>> traces) {
  if (!generation) {
    throw Error(name +
                " was not saved for generation. Compile a transformers language model in Python, call its generate() "
                "once, and then save it.");
  }
  settings_ = *generation;
  for (const auto& guarded : traces) {
    if (guarded->method == Generation::kEncode) {
      for (const std::int64_t length : sizes_served(*guarded, 0, 1)) source_lengths_.insert(length);
    } else if (guarded->method == Generation::kStep || guarded->method == Generation::kBegin) {
      Capacities& served = guarded->method == Generation::kStep ? capacities_ : first_capacities_;
      const auto first = guarded->signature.inputs.begin() + 2;
      cache_.assign(first, first + settings_.cache_tensors);
      const std::vector<std::int64_t> tokens = sizes_served(*guarded, 0, 1);
      const std::vector<std::int64_t> capacities = sizes_served(*guarded, 2, 2);
      for (std::size_t i = 0; i < tokens.size(); ++i) {
        if (tokens[i] > 0 && capacities[i] >= tokens[i] && capacities[i] <= serialize::limits::kElements)
          served[tokens[i]].insert(capacities[i]);
      }
    }
  }
  if (!capacities_.contains(1) || !first_capacities_.contains(1) ||
      (has_encoder() && (source_lengths_.empty() || *source_lengths_.begin() < 1))) {
    throw Error(name + " has no trace to generate with. Its weights may have changed their dtype or shape.");
  }
}

std::int64_t LanguageModel::longest_prompt() const {
  return has_encoder() ? *source_lengths_.rbegin() - 1 : largest_capacity();
}

LanguageModel::Block LanguageModel::next_block(std::int64_t cached, std::int64_t pending) const {
  for (auto sizes = (cached == 0 ? first_capacities_ : capacities_).lower_bound(pending);; ++sizes) {
    const auto& [tokens, capacities] = *sizes;
    if (const auto capacity = capacities.lower_bound(cached + tokens); capacity != capacities.end())
      return {tokens, *capacity};
  }
}

}  // namespace kiln::generate
