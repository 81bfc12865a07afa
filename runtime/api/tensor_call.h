#pragma once

#include <kiln/options.h>
#include <kiln/original.h>

#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "runtime/engine/call.h"

namespace kiln::runtime {

/// A call from C++, whose arguments are all tensors.
class TensorCall final : public Call {
 public:
  /// `original` is null where there is none. `form` is the stored argument structure that the inputs stand for, or null
  /// for plain positional ones.
  TensorCall(std::span<const at::Tensor> inputs, const std::vector<bool>& training, const detail::Original* original,
             const ir::Tree* form, const Options& options)
      : Call(inputs, training),
        original_(original),
        form_(form),
        is_unguarded_(original != nullptr && !options.assume_pure) {}

  const ir::Tree& arguments() override;
  bool has_arguments(const ir::Tree& tree) override;
  void run_original() override;
  [[nodiscard]] bool is_unguarded() const override { return is_unguarded_; }
  void begin_trace(bool revocable) override;
  std::span<const at::Tensor> traced_inputs() override { return aliases_; }
  HostFindings end_trace() override;
  void check_for_interrupt() override;
  void warn(const std::string& message) override;

  /// The call's tensors, given the engine's account of it.
  std::vector<at::Tensor> outputs_of(Outcome outcome);

  /// Null where the call cannot be cancelled.
  const std::stop_token* stop = nullptr;

 private:
  const detail::Original* original_;
  const ir::Tree* form_;
  bool is_unguarded_;
  ir::Tree positional_;
  /// What a recorded run is given. An argument then never is the very tensor that the model holds, and one that the
  /// model keeps shows in its count of references.
  std::vector<at::Tensor> aliases_;
  bool is_traced_ = false;
  bool is_revocable_ = false;
  c10::IValue result_;
};

}  // namespace kiln::runtime
