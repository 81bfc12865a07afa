#include "runtime/follow/ending.h"

#include <algorithm>
#include <ranges>

#include "runtime/follow/op_tree.h"
#include "runtime/support/fork_safety.h"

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
      old.usage->runs >= Variant::kRunsThatSettle || std::ranges::any_of(old.weights, is_new_parameter);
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

/// Moves the items that `moves` picks to `positions`.
template <typename Item>
void demote(std::vector<Item>& items, std::vector<std::size_t>& positions, const auto& moves) {
  for (const Item& item : items) {
    if (moves(item)) positions.push_back(item.position);
  }
  std::erase_if(items, moves);
}

}  // namespace

c10::SmallVector<at::Tensor, 8> Variant::inputs_among(const Operands& operands) const {
  c10::SmallVector<at::Tensor, 8> tensors;
  for (const std::size_t position : inputs) tensors.push_back(operands.as_used(position));
  for (const std::size_t position : parameters) tensors.push_back(operands.number_as_tensor(position));
  return tensors;
}

ir::Shape Variant::symbols_in(const Operands& operands) const {
  return formulas ? formulas->symbols_in(operands.extents.integers) : ir::Shape();
}

bool Variant::serves_sizes_of(const Operands& operands) const {
  if (operands.extents == extents) return true;
  const auto keeps_its_strides = [&](const Weight& weight) {
    const KnownValue& value = *operands.tensors[weight.position].known;
    return value.strides_in(operands.extents) == value.strides_in(extents);
  };
  return formulas && formulas->explain(operands.extents.integers) && std::ranges::all_of(weights, keeps_its_strides) &&
         (!plan || plan->serves(inputs_among(operands), symbols_in(operands)));
}

bool Variant::serves(const Operands& operands) const {
  return std::ranges::all_of(weights, [&](const Weight& weight) { return is_unchanged(weight, operands); }) &&
         std::ranges::all_of(constants,
                             [&](const Constant& one) { return operands.numbers[one.position].bits == one.bits; }) &&
         serves_sizes_of(operands);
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

Ending::Sighting Ending::note_sighting(const Operands& operands) {
  constexpr std::size_t kMostRuns = 16;
  Run run{operands.extents.integers, operands.numbers};
  const auto lock = support::brief_lock(this);
  const bool repeats_sizes = std::ranges::count(runs_, run.integers, &Run::integers) != 0;
  // The first runs stay, so that what varied among them is never taken for constant again.
  if (!repeats_sizes && runs_.size() == kMostRuns) runs_.erase(runs_.begin() + kMostRuns / 2);
  if (!repeats_sizes) runs_.push_back(std::move(run));
  return {++sightings_, ++recent_sightings_, repeats_sizes, runs_.size() > 1};
}

Ending::Proposal Ending::propose(const Operands& operands, const KnownOp& last) const {
  const auto known = knowledge();
  std::shared_ptr<const Variant> model;
  Proposal proposal;
  for (const auto& one : known->variants) {
    if (proposal.replaced || is_for_another_layer(*one, operands)) continue;
    model = one;
    if (one->serves_sizes_of(operands)) proposal.replaced = one;
  }
  Variant& variant = proposal.variant = model ? widened(*model, operands) : first_variant(operands);
  variant.outputs = known->wanted;
  if (const Variant* replaced = proposal.replaced.get(); replaced != nullptr && replaced->inputs == variant.inputs &&
                                                         replaced->parameters == variant.parameters &&
                                                         replaced->outputs == variant.outputs) {
    variant.plan = replaced->plan;
    variant.failure = replaced->failure;
    variant.extents = replaced->extents;
    variant.formulas = replaced->formulas;
    proposal.needs_plan = false;
    return proposal;
  }

  variant.extents = operands.extents;
  std::vector<Run> runs;
  {
    const auto lock = support::brief_lock(this);
    runs = runs_;
  }
  std::vector<ir::Shape> integers{operands.extents.integers};
  std::ranges::transform(runs, std::back_inserter(integers), &Run::integers);
  if (std::ranges::count(integers, integers.front()) == std::ssize(integers)) return proposal;
  auto formulas = runtime::Formulas::fit(open_trace_up_to(last), integers, runtime::Formulas::Symbols::AsNeeded);
  if (!formulas) return proposal;
  variant.formulas = std::make_shared<const runtime::Formulas>(std::move(*formulas));
  demote(variant.weights, variant.inputs, [&](const Variant::Weight& weight) {
    return std::ranges::any_of(variant.formulas->trace().sizes[operands.tensors[weight.position].value],
                               [](const ir::Expression& size) { return size.kind != ir::Expression::Kind::Constant; });
  });
  demote(variant.constants, variant.parameters, [&](const Variant::Constant& constant) {
    return std::ranges::any_of(runs,
                               [&](const Run& run) { return run.numbers[constant.position].bits != constant.bits; });
  });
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
  const auto lock = support::brief_lock(this);
  if (variant) recent_sightings_ = 0;
}

}  // namespace kiln::follow
