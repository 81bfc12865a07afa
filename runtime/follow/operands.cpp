#include "runtime/follow/operands.h"

#include <ATen/core/Tensor.h>
#include <kiln/error.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/follow/deferred.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/eligibility.h"
#include "runtime/record/tripwire.h"
#include "runtime/support/memory.h"

namespace kiln::follow {

bool is_parameter(const at::TensorBase& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta == nullptr) return false;
  return meta->is_view_ ? tensor.is_view() && is_parameter(tensor._base()) : meta->grad_fn_ == nullptr;
}

bool is_lent(const c10::Storage& storage, std::size_t known_holders) {
  // `numpy()` takes away the right to resize, and its array holds a second tensor.
  return !storage.resizable() && !support::is_foreign(*storage.unsafeGetStorageImpl()) &&
         storage.use_count() > known_holders;
}

bool is_exposed(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *allocation_of(tensor);
  if (record::Tripwire::is_copy_on_write(storage)) return true;
  if (storage.resizable()) return false;
  if (support::is_foreign(storage)) return support::is_borrowed(storage);
  // A parameter from `torch.load` looks lent while its state dict lives, so only a checksum tells of those.
  return !tensor.requires_grad() && is_lent(storage_of(tensor), /*known_holders=*/1);
}

bool is_worth_a_copy(const at::Tensor& exposed) {
  constexpr std::size_t kMostBytes = 4 << 20;
  return !is_parameter(exposed) && support::bytes_of(exposed).size() <= kMostBytes;
}

at::Tensor transposed_weight(const at::Tensor& weight) {
  if (c10::GradMode::is_enabled() || c10::InferenceMode::is_enabled() ||
      c10::AutogradState::get_tls_state().get_view_replay_enabled() || !is_parameter(weight) || weight.is_inference() ||
      Deferred::of(weight) != nullptr || weight.dim() != 2 || record::active_mode() != nullptr ||
      record::unusual_external_kind(weight) != nullptr) {
    return {};
  }
  auto view = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(weight.storage()),
                                                   weight.key_set(), weight.dtype());
  view->set_sizes_and_strides(c10::IntArrayRef{weight.size(1), weight.size(0)},
                              c10::IntArrayRef{weight.stride(1), weight.stride(0)}, weight.storage_offset());
  return torch::autograd::as_view(weight, at::Tensor(std::move(view)), true, true, nullptr, nullptr,
                                  torch::autograd::CreationMeta::NO_GRAD_MODE);
}

void Operands::require_their_memory() const {
  for (const Tensor& operand : tensors) {
    if (operand.storage.nbytes() >= operand.storage_bytes) continue;
    throw Error(
        "A tensor's storage was shrunk while an op that reads it was still deferred. Read a value of that op's result "
        "first.");
  }
}

at::Tensor Operands::as_used(std::size_t position) const {
  const Tensor& operand = tensors[position];
  if (allocation_of(operand.tensor) == operand.storage.unsafeGetStorageImpl()) return operand.tensor;
  return runtime::tensor_in(operand.storage, operand.known->observed_in(extents), operand.offset);
}

at::Tensor Operands::borrowed(std::size_t position) const {
  const Tensor& operand = tensors[position];
  const auto bytes = static_cast<std::int64_t>(operand.storage.nbytes());
  return runtime::tensor_in(runtime::borrow_storage(const_cast<void*>(operand.storage.data()), bytes),
                            operand.known->observed_in(extents), operand.offset);
}

at::Tensor Operands::number_as_tensor(std::size_t position) const {
  const Number& number = numbers[position];
  c10::Storage storage = runtime::allocate_storage(sizeof(number.bits));
  std::memcpy(storage.mutable_data(), &number.bits, sizeof(number.bits));
  return runtime::tensor_in(std::move(storage),
                            {.dtype = number.is_real ? ir::DType::Float64 : ir::DType::Int64, .is_number = true});
}

void fix_numbers(ir::Trace& trace, std::span<const Operands::Number> numbers) {
  // Both are in the order of the values.
  auto number = numbers.begin();
  for (ir::TraceNode& node : trace.nodes) {
    for (ir::NamedArgument& argument : node.arguments) {
      if (number == numbers.end() || argument.value != ir::Argument{ir::ValueRef{number->value}}) continue;
      argument.value = number->is_real ? ir::Argument{std::bit_cast<double>(number->bits)} : ir::Argument{number->bits};
      ++number;
    }
  }
}

}  // namespace kiln::follow
