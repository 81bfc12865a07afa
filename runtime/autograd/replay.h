#pragma once

#include <torch/csrc/autograd/function.h>

#include "runtime/autograd/differentiable.h"

namespace kiln::runtime {

/// A trace that has been run again under autograd, for a backward pass that no plan serves.
class Replay {
 public:
  using Gradients = torch::autograd::variable_list;

  /// `edges` lead from the sources, which it leaves as they are. Random ops draw from `generator_state`, if given. With
  /// `is_cut`, no gradient passes through one output to another, since the caller's graph takes it there.
  Replay(const Differentiable& subject, std::span<const at::Tensor> sources, const torch::autograd::edge_list& edges,
         const at::Tensor& generator_state, bool is_cut);

  /// From the outputs' gradients to those of the sources that are `wanted`.
  [[nodiscard]] Gradients of_sources(const Gradients& of_outputs, c10::function_ref<bool(std::size_t)> wanted) const;
  /// From one output's gradient to its share of those upstream.
  [[nodiscard]] Gradients of_upstream(std::size_t output, const at::Tensor& gradient) const;

 private:
  [[nodiscard]] Gradients run(const torch::autograd::edge_list& roots, const Gradients& seeds,
                              const torch::autograd::edge_list& targets) const;

  const Derivation* derivation_;
  torch::autograd::edge_list sources_;
  /// By output: its history, and the node after that which its users depend on.
  torch::autograd::edge_list outputs_;
  torch::autograd::edge_list gates_;
  std::shared_ptr<bool> are_gates_shut_ = std::make_shared<bool>(false);
};

}  // namespace kiln::runtime
