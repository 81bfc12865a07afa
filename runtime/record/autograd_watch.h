#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <span>

namespace kiln::record {

/// Follows autograd through a recorded run, to learn whether replaying its ops would give the same gradients.
class AutogradWatch {
 public:
  AutogradWatch();

  /// Whether gradients were enabled when the run began.
  [[nodiscard]] bool began_enabled() const { return began_enabled_; }
  /// Whether the run has started a backward pass of its own.
  [[nodiscard]] bool in_backward() const;

  /// Between ops: only a custom `autograd::Function` makes graph nodes there, and it does so in any gradient mode.
  void before_op();
  void after_op();
  /// The run made a tensor of its own require gradients.
  void note_new_leaf() { replayable_ = false; }

  /// Ask these after a last `before_op`.
  [[nodiscard]] bool ran_custom_function() const { return ran_custom_function_; }
  [[nodiscard]] bool is_replayable(std::span<const at::Tensor> outputs) const;

 private:
  bool began_enabled_;
  bool replayable_;
  bool ran_custom_function_ = false;
  int graph_task_;
  std::uint64_t first_node_;
  std::uint64_t next_node_;
};

}  // namespace kiln::record
