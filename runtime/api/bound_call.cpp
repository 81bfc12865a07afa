#include <ATen/core/Tensor.h>
#include <kiln/bound_call.h>
#include <kiln/error.h>

#include <utility>

#include "runtime/api/wrapper.h"

namespace kiln {

class BoundCall::Parts {
 public:
  Parts(Compiled model, std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs)
      : model_(std::move(model)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
    model_->warm_up(inputs_);
    bind();
  }

  void run() {
    if (binding_ && binding_->is_current() && binding_->plan.run()) return binding_->ledger->count_compiled_call();
    binding_.reset();
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> results = model_->run(inputs_);
    check_outputs(results);
    // A result may be an input that is also an output.
    for (at::Tensor& result : results) result = result.clone();
    for (std::size_t i = 0; i < results.size(); ++i) outputs_[i].copy_(results[i]);
    bind();
  }

  [[nodiscard]] bool is_real_time() const { return binding_ && binding_->plan.is_real_time(); }

 private:
  void bind() {
    const c10::NoGradGuard no_grad;
    binding_ = runtime::Wrapper::of(*model_).bind(inputs_);
    if (!binding_) return;
    auto unbound = std::move(binding_);
    check_outputs(unbound->plan.results());
    if (unbound->plan.deliver_to(outputs_)) binding_ = std::move(unbound);
  }

  void check_outputs(std::span<const at::Tensor> results) const {
    if (results.size() != outputs_.size())
      throw InputMismatch(
          c10::str("The model gives ", results.size(), " tensors, and ", outputs_.size(), " are bound."));
    for (std::size_t i = 0; i < results.size(); ++i) {
      const at::Tensor& output = outputs_[i];
      if (!output.defined() || output.dtype() != results[i].dtype() || output.sizes() != results[i].sizes()) {
        throw InputMismatch(c10::str("The tensor that is bound as output ", i, " must be ", results[i].scalar_type(),
                                     " with the sizes ", results[i].sizes(), "."));
      }
    }
  }

  Compiled model_;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> outputs_;
  /// Null where no plan can serve the call without the engine.
  std::unique_ptr<runtime::Wrapper::Binding> binding_;
};

BoundCall::BoundCall(Compiled model, std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs)
    : parts_(std::make_unique<Parts>(std::move(model), std::move(inputs), std::move(outputs))) {}

BoundCall::~BoundCall() = default;
BoundCall::BoundCall(BoundCall&&) noexcept = default;
BoundCall& BoundCall::operator=(BoundCall&&) noexcept = default;

void BoundCall::run() { parts_->run(); }

bool BoundCall::is_real_time() const { return parts_->is_real_time(); }

}  // namespace kiln
