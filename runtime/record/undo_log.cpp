#include "runtime/record/undo_log.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <mutex>
#include <ranges>

#include "runtime/record/eligibility.h"
#include "runtime/support/memory.h"

namespace kiln::record {
namespace {

void for_each_dense_tensor(c10::ArrayRef<c10::IValue> values, c10::function_ref<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) for_each_dense_tensor(value.toListRef(), visit);
    if (value.isTensor() && unusual_kind(value.toTensor()) == nullptr) visit(value.toTensor());
  }
}

/// `copy_` refuses an expanded tensor, which `fill_` accepts.
at::Tensor without_repeats(at::Tensor tensor) {
  for (std::int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

}  // namespace

bool shares_storage(const at::Tensor& tensor, std::span<const at::Tensor> others) {
  return std::ranges::any_of(others,
                             [&](const at::Tensor& other) { return other.has_storage() && other.is_alias_of(tensor); });
}

void UndoLog::before_op(const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments) {
  given_.clear();
  for_each_dense_tensor(arguments, [&](const at::Tensor& one) { given_.push_back(support::allocation_of(one)); });
  for (const OpTraits::Write& write : traits.writes) {
    for_each_dense_tensor(arguments[write.argument], [&](const at::Tensor& tensor) { keep(tensor, true); });
  }
  if (traits.changes_metadata || traits.role == OpTraits::Role::AssignsData) {
    for_each_dense_tensor(arguments.front(), [&](const at::Tensor& tensor) { keep(tensor, false); });
  }
  for (const c10::IValue& argument : arguments) {
    if (!argument.isGenerator() || !argument.toGenerator().defined()) continue;
    at::Generator generator = argument.toGenerator();
    if (generator == at::detail::getDefaultCPUGenerator()) continue;
    const std::lock_guard lock(generator.mutex());
    own_generators_.emplace_back(generator, generator.get_state());
  }
}

void UndoLog::after_op(const OpTraits& traits, c10::ArrayRef<c10::IValue> results) {
  for_each_dense_tensor(results, [&](const at::Tensor& result) {
    const c10::StorageImpl* storage = support::allocation_of(result);
    const bool is_new = traits.role == OpTraits::Role::Literal ? !support::is_foreign(*storage)
                                                               : std::ranges::find(given_, storage) == given_.end();
    if (is_new) disregard(result);
  });
}

void UndoLog::disregard(const at::Tensor& tensor) {
  allocated_.try_emplace(support::allocation_of(tensor), support::storage_of(tensor).getWeakStorageImpl());
}

bool UndoLog::has_allocated(const at::Tensor& tensor) const {
  return allocated_.contains(support::allocation_of(tensor));
}

void UndoLog::keep(const at::Tensor& tensor, bool with_values) {
  if (has_allocated(tensor)) return;
  const at::Tensor place = tensor.variable_data();
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  changes_.push_back({decltype(Change::tensor)(tensor.getIntrusivePtr()), place,
                      with_values ? without_repeats(place).clone() : at::Tensor(), counter,
                      counter.enabled() ? counter.current_version() : 0});
}

std::vector<at::Tensor> UndoLog::written() const {
  std::vector<at::Tensor> places(changes_.size());
  std::ranges::transform(changes_, places.begin(), &Change::place);
  return places;
}

void UndoLog::undo_writes_to(std::span<const at::Tensor> tensors) {
  const auto is_chosen = [&](const Change& change) { return shares_storage(change.place, tensors); };
  for (auto& [weak, place, values, counter, version] : changes_ | std::views::reverse | std::views::filter(is_chosen)) {
    const c10::InferenceMode mode(place.is_inference());
    if (values.defined()) without_repeats(place).copy_(values);
    if (counter.enabled()) counter.set_version(version);
    const at::Tensor tensor(weak.lock());
    if (tensor.defined() && (!tensor.is_set_to(place) || tensor.dtype() != place.dtype())) tensor.set_data(place);
  }
  std::erase_if(changes_, is_chosen);
}

void UndoLog::spare(const at::Tensor& tensor) {
  std::erase_if(changes_, [&](const Change& one) {
    return one.tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl() || shares_storage(one.place, {&tensor, 1});
  });
}

void UndoLog::rewind_generators() {
  draws_.rewind();
  for (auto& [generator, state] : own_generators_ | std::views::reverse) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  }
  own_generators_.clear();
}

void UndoLog::roll_back() {
  undo_writes_to(written());
  rewind_generators();
}

}  // namespace kiln::record
