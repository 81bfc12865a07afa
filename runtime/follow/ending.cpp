#include "runtime/follow/ending.h"

#include <algorithm>

namespace kiln::follow {
namespace {

std::uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

Variant::Weight weight_at(const Operands& operands, std::size_t position) {
  const Operands::Tensor& operand = operands.tensors[position];
  return {position, operand.storage.getWeakStorageImpl(), operand.offset,
          is_parameter(operand.tensor) ? std::nullopt : std::optional(version_of(operand.tensor))};
}

bool is_in_place(const Variant::Weight& weight, const Operands& operands) {
  const Operands::Tensor& operand = operands.tensors[weight.position];
  return weight.storage._unsafe_get_target() == operand.storage.unsafeGetStorageImpl() &&
         weight.offset == operand.offset;
}

bool is_unchanged(const Variant::Weight& weight, const Operands& operands) {
  return is_in_place(weight, operands) &&
         (!weight.version || *weight.version == version_of(operands.tensors[weight.position].tensor));
}

Variant first_variant(const Operands& operands) {
  Variant variant;
  for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
    operands.tensors[i].is_fresh ? variant.inputs.push_back(i) : variant.weights.push_back(weight_at(operands, i));
  }
  for (std::size_t i = 0; i < operands.numbers.size(); ++i) variant.constants.push_back({i, operands.numbers[i].bits});
  return variant;
}

/// Whether the variant is for other parameters that are still there, as those of another layer are.
bool is_for_another_layer(const Variant& variant, const Operands& operands) {
  return std::ranges::any_of(variant.weights, [&](const Variant::Weight& weight) {
    return !weight.version && !is_in_place(weight, operands) && !weight.storage.expired() &&
           !operands.tensors[weight.position].is_fresh;
  });
}

/// `old` as it must be for these operands. A tensor that stood still for a while was reloaded, and stays a weight.
Variant widened(const Variant& old, const Operands& operands) {
  Variant variant{.inputs = old.inputs, .parameters = old.parameters};
  const auto is_new_parameter = [&](const Variant::Weight& one) { return !one.version && !is_in_place(one, operands); };
  const bool is_reloaded =
      old.usage->runs >= Variant::kRunsThatRepay || std::ranges::any_of(old.weights, is_new_parameter);
  for (const Variant::Weight& weight : old.weights) {
    if (is_unchanged(weight, operands) || (is_reloaded && !operands.tensors[weight.position].is_fresh)) {
      variant.weights.push_back(weight_at(operands, weight.position));
    } else {
      variant.inputs.push_back(weight.position);
    }
  }
  for (const Variant::Constant& constant : old.constants) {
    const bool is_steady = operands.numbers[constant.position].bits == constant.bits;
    is_steady ? variant.constants.push_back(constant) : variant.parameters.push_back(constant.position);
  }
  return variant;
}

}  // namespace

bool Variant::serves(const Operands& operands) const {
  return std::ranges::all_of(weights, [&](const Weight& weight) { return is_unchanged(weight, operands); }) &&
         std::ranges::all_of(constants,
                             [&](const Constant& one) { return operands.numbers[one.position].bits == one.bits; });
}

std::shared_ptr<const Variant> Ending::Knowledge::variant_for(const Operands& operands) const {
  const auto found = std::ranges::find_if(variants, [&](const auto& variant) {
    return variant->outputs.size() == wanted.size() && variant->serves(operands);
  });
  return found == variants.end() ? nullptr : *found;
}

void Ending::update(c10::function_ref<void(Knowledge&)> change) {
  for (;;) {
    const auto before = knowledge();
    auto after = std::make_shared<Knowledge>(*before);
    change(*after);
    if (knowledge_.replace(before, std::move(after))) return;
  }
}

void Ending::want(std::int32_t cell) {
  const auto lacks_it = [&](const Knowledge& known) { return !std::ranges::binary_search(known.wanted, cell); };
  if (!lacks_it(*knowledge())) return;
  update([&](Knowledge& known) {
    if (lacks_it(known)) known.wanted.insert(std::ranges::lower_bound(known.wanted, cell), cell);
  });
}

Ending::Proposal Ending::propose(const Operands& operands) const {
  const auto known = knowledge();
  const auto old =
      std::ranges::find_if(known->variants, [&](const auto& one) { return !is_for_another_layer(*one, operands); });
  Proposal proposal;
  if (old == known->variants.end()) {
    proposal.variant = first_variant(operands);
  } else {
    proposal = {widened(**old, operands), *old};
  }
  Variant& variant = proposal.variant;
  variant.outputs = known->wanted;
  if (const Variant* replaced = proposal.replaced.get(); replaced != nullptr && replaced->inputs == variant.inputs &&
                                                         replaced->parameters == variant.parameters &&
                                                         replaced->outputs == variant.outputs) {
    variant.plan = replaced->plan;
    variant.failure = replaced->failure;
    variant.symbols = replaced->symbols;
    proposal.needs_plan = false;
  }
  return proposal;
}

void Ending::replace(const Variant* old, const std::shared_ptr<const Variant>& variant) {
  update([&](Knowledge& known) {
    // One whose weights are gone would keep their packed copies.
    std::erase_if(known.variants, [&](const auto& one) {
      return one.get() == old || std::ranges::any_of(one->weights, &WeakStorage::expired, &Variant::Weight::storage);
    });
    if (variant) known.variants.push_back(variant);
  });
}

}  // namespace kiln::follow
