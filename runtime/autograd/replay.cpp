#include "runtime/autograd/replay.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <utility>

#include "runtime/autograd/joint.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/tensors.h"

namespace kiln::runtime {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::impl::gradient_edge;

class Gate final : public torch::autograd::Node {
 public:
  Gate(Edge edge, std::shared_ptr<const bool> is_shut)
      : Node(edge_list{std::move(edge)}), is_shut_(std::move(is_shut)) {}

 private:
  Replay::Gradients apply(Replay::Gradients&& gradients) override {
    return *is_shut_ ? Replay::Gradients(1) : std::move(gradients);
  }

  std::shared_ptr<const bool> is_shut_;
};

/// Gives the default generator `state`, and returns the one that it had.
at::Tensor exchange_generator_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  at::Tensor before = generator.get_state();
  generator.set_state(state);
  return before;
}

}  // namespace

Replay::Replay(const Differentiable& subject, std::span<const at::Tensor> sources, const edge_list& edges,
               const at::Tensor& generator_state, bool is_cut)
    : derivation_(subject.derivation.get()),
      sources_(sources.size()),
      outputs_(subject.trace.outputs.size()),
      gates_(outputs_.size()) {
  const PlainAutograd plain;
  // Each source gets a node of its own, at which the inner backward pass stops. It would otherwise fire the sources'
  // hooks early, and count twice a source that was computed from another.
  std::vector<at::Tensor> fresh;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    at::Tensor& one =
        fresh.emplace_back(derivation_->sources[i].is_written ? copy_of(sources[i]) : sources[i].tensor_data());
    if (!edges[i].is_valid()) continue;
    torch::autograd::impl::set_gradient_edge(one, edges[i]);
    one = one.alias();
    sources_[i] = gradient_edge(one);
  }

  const auto after_op = [&](std::size_t node, std::span<const at::Tensor> values) {
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const at::Tensor& output = values[subject.trace.outputs[i]];
      if (derivation_->outputs[i].last_node != node || !derivation_->outputs[i].has_history || !output.requires_grad())
        continue;
      outputs_[i] = gradient_edge(output);
      if (!is_cut) continue;
      torch::autograd::set_history(output, c10::make_intrusive<Gate>(outputs_[i], are_gates_shut_));
      gates_[i] = gradient_edge(output);
    }
  };
  const at::Tensor present = generator_state.defined() ? exchange_generator_state(generator_state) : at::Tensor();
  const auto restore = c10::make_scope_exit([&] {
    if (present.defined()) exchange_generator_state(present);
  });
  TORCH_CHECK(interpret(subject.trace, fresh, {}, {}, after_op),
              "kiln: the model took another branch when it was replayed for backward than it took in forward.");
}

Replay::Gradients Replay::run(const edge_list& roots, const Gradients& seeds, const edge_list& targets) const {
  // A second derivative passes through the gates.
  *are_gates_shut_ = true;
  const auto open = c10::make_scope_exit([&] { *are_gates_shut_ = false; });
  const bool creates_graph = c10::GradMode::is_enabled();
  const bool is_cut = std::ranges::any_of(gates_, &Edge::is_valid);
  const PlainAutograd plain;
  return differentiate(roots, seeds, targets, creates_graph || is_cut, creates_graph);
}

Replay::Gradients Replay::of_sources(const Gradients& of_outputs, c10::function_ref<bool(std::size_t)> wanted) const {
  edge_list roots;
  Gradients seeds;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (!of_outputs[i].defined() || !outputs_[i].is_valid()) continue;
    roots.push_back(outputs_[i]);
    seeds.push_back(of_outputs[i]);
  }
  std::vector<std::size_t> positions;
  edge_list targets;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (!sources_[i].is_valid() || !wanted(i)) continue;
    positions.push_back(i);
    targets.push_back(sources_[i]);
  }
  const Gradients found = run(roots, seeds, targets);
  Gradients gradients(sources_.size());
  for (std::size_t i = 0; i < positions.size(); ++i) gradients[positions[i]] = found[i];
  return gradients;
}

Replay::Gradients Replay::of_upstream(std::size_t output, const at::Tensor& gradient) const {
  edge_list targets;
  for (const std::size_t upstream : derivation_->outputs[output].upstream) targets.push_back(gates_[upstream]);
  return run({outputs_[output]}, {gradient}, targets);
}

}  // namespace kiln::runtime
