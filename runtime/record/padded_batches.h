#pragma once

#include <ATen/core/TensorBody.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <vector>

namespace kiln::record {

/// Given a padding mask, `nn.TransformerEncoder` packs its batch into a nested tensor, runs its layers on that, and
/// pads the result. A trace holds no nested tensor, so this does the same on the padded batch for the recorder to see.
class PaddedBatches {
 public:
  /// Takes the arguments of `OpObserver::on_op`. False where the op is none of those three, and has not run.
  bool stand_in_for(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack, c10::function_ref<void()> run);
  void clear() { batches_.clear(); }

 private:
  struct Batch {
    at::Tensor nested;
    at::Tensor padded;
    at::Tensor is_padding;
  };

  std::vector<Batch> batches_;
};

}  // namespace kiln::record
