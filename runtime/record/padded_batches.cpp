#include "runtime/record/padded_batches.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <algorithm>

#include "runtime/record/interception.h"

namespace kiln::record {

bool PaddedBatches::stand_in_for(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                                 c10::function_ref<void()> run) {
  const std::string& name = op.schema().name();
  const bool packs = name == "aten::_nested_tensor_from_mask";
  if (!packs && batches_.empty()) return false;
  std::vector<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size()).vec();
  // A check of the mask would raise an error that no trace repeats.
  if (packs && !arguments.back().toBool()) {
    run();
    const Interception::Reentry recorded;
    const at::Tensor& mask = arguments[1].toTensor();
    const at::Tensor is_padding = at::arange(mask.size(1)).ge(mask.sum(1, /*keepdim=*/true));
    // Attention would spread a NaN from the padding.
    batches_.push_back(
        {stack.back().toTensor(), arguments[0].toTensor().masked_fill(is_padding.unsqueeze(2), 0), is_padding});
    return true;
  }

  const auto found = std::ranges::find_if(batches_, [&](const Batch& batch) {
    return !arguments.empty() && arguments[0].isTensor() && arguments[0].toTensor().is_same(batch.nested);
  });
  if (found == batches_.end()) return false;
  const Batch& batch = *found;
  if (name == "aten::_transformer_encoder_layer_fwd" && arguments[arguments.size() - 2].isNone()) {
    constexpr std::int64_t kKeyPaddingMask = 1;
    run();
    const Interception::Reentry recorded;
    arguments[0] = batch.padded;
    arguments[arguments.size() - 2] = batch.is_padding;
    arguments.back() = kKeyPaddingMask;
    op.callBoxed(arguments);
    batches_.push_back({stack.back().toTensor(), arguments.back().toTensor(), batch.is_padding});
    return true;
  }
  if (name == "aten::to_padded_tensor" && arguments[2].isIntList() &&
      batch.padded.sizes() == arguments[2].toIntVector()) {
    run();
    const Interception::Reentry recorded;
    stack.back() = batch.padded.masked_fill(batch.is_padding.unsqueeze(2), arguments[1].toDouble());
    return true;
  }
  return false;
}

}  // namespace kiln::record
