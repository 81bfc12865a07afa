#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <span>
#include <unordered_set>

namespace torch::autograd {
struct Node;
}

namespace kiln::record {

bool has_hooks(torch::autograd::Node& node);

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
  /// Nodes that are made from here on are kiln's own.
  void after_model();
  /// Within a backward pass of the run's own.
  void note_backward();
  /// The run made a tensor of its own require gradients.
  void note_new_leaf() { replayable_ = false; }

  /// Ask these after a last `before_op`.
  [[nodiscard]] bool ran_custom_function() const { return ran_custom_function_; }
  [[nodiscard]] bool is_replayable(std::span<const at::Tensor> outputs) const;
  /// Whether a backward pass has freed a part of the history of each output that has one.
  [[nodiscard]] bool is_spent(std::span<const at::Tensor> outputs) const;

 private:
  bool began_enabled_;
  bool replayable_;
  bool ran_custom_function_ = false;
  bool has_model_returned_ = false;
  int graph_task_;
  int last_backward_ = graph_task_;
  /// The sequence numbers of the nodes that the run's backward passes have freed.
  std::unordered_set<std::uint64_t> freed_;
  std::uint64_t first_node_;
  std::uint64_t next_node_;
};

}  // namespace kiln::record
