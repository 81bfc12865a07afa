#include "runtime/autograd/lazy_backward.h"

#include <kiln/error.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <optional>

#include "runtime/plan/holders.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/tensors.h"
#include "runtime/sizes/specs.h"

namespace kiln::runtime {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

/// Makes `node` the history of the wanted outputs, and returns their positions in the order of its gradients. An output
/// that repeats an earlier one stays the same object.
template <typename IsWanted>
std::vector<std::size_t> set_history(const c10::intrusive_ptr<Node>& node, std::vector<at::Tensor>& outputs,
                                     const IsWanted& is_wanted) {
  const std::vector<std::size_t> firsts = first_positions(number_inputs(outputs));
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (firsts[i] != i) {
      outputs[i] = outputs[firsts[i]];
    } else if (is_wanted(i)) {
      // A view takes its history from its base, so it cannot be given one.
      if (outputs[i].is_view()) outputs[i] = outputs[i].variable_data();
      torch::autograd::set_history(outputs[i], node);
      positions.push_back(i);
    }
  }
  return positions;
}

class LazyBackward final : public Node {
 public:
  LazyBackward(std::shared_ptr<const ir::GuardedTrace> guarded, std::span<const at::Tensor> inputs,
               std::span<const at::Tensor> captures)
      : guarded_(std::move(guarded)), input_count_(inputs.size()) {
    sources_.reserve(inputs.size() + captures.size());
    sources_.assign(inputs.begin(), inputs.end());
    sources_.insert(sources_.end(), captures.begin(), captures.end());
    references_.emplace(captures);
    set_next_edges(torch::autograd::collect_next_edges(sources_));
    // After `x += model(x)` this node is part of the input's history, which it must not keep alive in turn.
    for (std::size_t i = 0; i < input_count_; ++i) {
      sources_[i] = sources_[i].is_inference() ? sources_[i].clone() : sources_[i].tensor_data();
    }
    versions_.reserve(sources_.size());
    for (const at::Tensor& source : sources_) versions_.push_back(version_of(source));
  }

  void set_outputs(std::vector<std::size_t> positions) { output_positions_ = std::move(positions); }

  [[nodiscard]] std::string name() const override { return "KilnBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    references_.reset();
    sources_.clear();
  }

  variable_list apply(variable_list&& gradients) override {
    const bool create_graph = c10::GradMode::is_enabled();
    const c10::AutoGradMode recording(true);
    // Forward ran without autocast, wherever backward is called.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list sources = fresh_sources();
    const auto outputs =
        interpret(guarded_->trace, std::span(sources).first(input_count_), std::span(sources).subspan(input_count_));
    TORCH_CHECK(outputs,
                "kiln: the model took another branch when it was replayed for backward than it took in forward. "
                "Call it in training mode to have autograd follow the original.");

    variable_list roots;
    variable_list seeds;
    for (std::size_t i = 0; i < output_positions_.size(); ++i) {
      const at::Tensor& output = (*outputs)[output_positions_[i]];
      if (!gradients[i].defined() || !output.requires_grad()) continue;
      roots.push_back(output);
      seeds.push_back(std::move(gradients[i]));
    }
    return gradients_of(sources, roots, seeds, create_graph);
  }

 private:
  /// Each source behind a graph node of its own, at which the inner backward pass stops. It would otherwise fire the
  /// sources' hooks early, and count twice a source that was computed from another.
  variable_list fresh_sources() {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!sources_.empty(), torch::autograd::ERR_BACKWARD_TWICE);
    variable_list fresh;
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      TORCH_CHECK(version_of(sources_[i]) == versions_[i],
                  "one of the variables needed for gradient computation has been modified by an inplace operation: an "
                  "argument or weight of a model compiled by kiln changed between forward and backward");
      fresh.push_back(sources_[i].tensor_data());
      if (!next_edge(i).is_valid()) continue;
      torch::autograd::impl::set_gradient_edge(fresh.back(), next_edge(i));
      fresh.back() = fresh.back().alias();
    }
    return fresh;
  }

  variable_list gradients_of(const variable_list& sources, const variable_list& roots, const variable_list& seeds,
                             bool create_graph) const {
    std::vector<std::size_t> positions;
    variable_list wanted;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (!task_should_compute_output(i)) continue;
      positions.push_back(i);
      wanted.push_back(sources[i]);
    }
    variable_list gradients(sources.size());
    if (roots.empty() || wanted.empty()) return gradients;
    const variable_list found =
        torch::autograd::grad(roots, wanted, seeds, std::nullopt, create_graph, /*allow_unused=*/true);
    for (std::size_t i = 0; i < positions.size(); ++i) gradients[positions[i]] = found[i];
    return gradients;
  }

  std::shared_ptr<const ir::GuardedTrace> guarded_;
  std::size_t input_count_;
  /// The inputs, then the captures.
  variable_list sources_;
  /// Without it, an output that is kept would make the weights look lent, and so have them read on every call.
  std::optional<OwnReferences> references_;
  std::vector<std::int64_t> versions_;
  std::vector<std::size_t> output_positions_;
};

class FailingBackward final : public Node {
 public:
  FailingBackward(std::string message, torch::autograd::edge_list&& edges)
      : Node(std::move(edges)), message_(std::move(message)) {}

  [[nodiscard]] std::string name() const override { return "KilnNotDifferentiable"; }
  variable_list apply(variable_list&& /*gradients*/) override { throw Error(message_); }

 private:
  std::string message_;
};

}  // namespace

void attach_lazy_backward(std::shared_ptr<const ir::GuardedTrace> guarded, std::span<const at::Tensor> inputs,
                          std::span<const at::Tensor> captures, const std::vector<bool>& wanted,
                          std::vector<at::Tensor>& outputs) {
  const auto node = c10::make_intrusive<LazyBackward>(std::move(guarded), inputs, captures);
  node->set_outputs(set_history(node, outputs, [&](std::size_t i) { return wanted[i]; }));
}

void attach_failing_backward(const std::string& message, std::span<const at::Tensor> sources,
                             std::vector<at::Tensor>& outputs) {
  const auto node = c10::make_intrusive<FailingBackward>(
      message, torch::autograd::collect_next_edges(c10::ArrayRef(sources.data(), sources.size())));
  set_history(node, outputs, [&](std::size_t i) {
    return torch::autograd::isDifferentiableType(outputs[i].scalar_type()) &&
           std::ranges::none_of(sources, [&](const at::Tensor& source) { return source.is_same(outputs[i]); });
  });
}

}  // namespace kiln::runtime
