#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>
#include <span>
#include <vector>

#include "runtime/plan/folds.h"
#include "runtime/plan/instances.h"

namespace kiln::runtime {

/// A plan with its tensors and all of its memory in place, so that a run has nothing to look up or to allocate. It is
/// for one thread at a time.
class BoundPlan {
 public:
  /// `instance` is one of `plan`'s. `folded` is current for the call. The plan has no ATen step.
  BoundPlan(std::shared_ptr<const Plan> plan, std::shared_ptr<const Instance> instance,
            std::shared_ptr<const Folds::Values> folded, const CallArguments& call, std::vector<at::Tensor> written);

  /// Where a run leaves the trace's outputs.
  [[nodiscard]] std::span<const at::Tensor> results() const { return results_; }
  /// Has each run copy the results to tensors of their dtypes and sizes. False where those cannot take a plain copy.
  [[nodiscard]] bool deliver_to(std::span<const at::Tensor> outputs);

  /// False, with no effect, where a tensor has moved, a packed weight has changed or a guard has stopped the plan.
  [[nodiscard]] bool run();

  [[nodiscard]] bool is_real_time() const;

 private:
  /// Where and how a tensor lay when it was bound.
  struct Place {
    explicit Place(const at::Tensor& tensor);
    [[nodiscard]] bool holds() const;

    at::Tensor tensor;
    const void* data;
    caffe2::TypeMeta dtype;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
  };
  struct Copy {
    at::Tensor from;
    at::Tensor to;
  };

  [[nodiscard]] CallArguments call() const { return {inputs_, captures_, threads_}; }

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<const Instance> instance_;
  std::shared_ptr<const Folds::Values> folded_;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> captures_;
  int threads_;
  /// All of the caller's tensors that a run writes.
  std::vector<at::Tensor> written_;
  Executable::Workspace workspace_;
  std::vector<at::Tensor> results_;
  std::vector<Place> places_;
  /// The writes to inputs and state, and then the outputs.
  std::vector<Copy> copies_;
};

}  // namespace kiln::runtime
