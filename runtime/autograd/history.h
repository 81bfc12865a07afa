#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/autograd/differentiable.h"
#include "runtime/plan/holders.h"

namespace kiln::runtime {

class Replay;

/// The history of all outputs of one run of a plan. Its gradients come in the order of the outputs.
class Backward final : public torch::autograd::Node {
 public:
  /// Make it before the run. `edges` lead from the sources. Without a joint plan, a backward pass replays the trace.
  Backward(std::shared_ptr<Differentiable> subject, std::span<const at::Tensor> sources,
           torch::autograd::edge_list edges, std::shared_ptr<const JointPlan> joint, int threads);

  /// Runs the forward pass of the joint plan.
  [[nodiscard]] PlanResult forward(std::span<const at::Tensor> sources, c10::function_ref<void()> between_steps);

  /// Becomes the history of those outputs that have one. An output that repeats an earlier one stays the same object.
  void adopt(std::vector<at::Tensor>& outputs);
  /// The same for tensors that have their taps already. Those without a history have none.
  void adopt(std::span<const c10::intrusive_ptr<class Tap>> taps);

  [[nodiscard]] std::string name() const override { return "KilnBackward"; }
  void release_variables() override;

 private:
  friend class Tap;
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override;
  [[nodiscard]] std::optional<torch::autograd::variable_list> run_plan(
      const torch::autograd::variable_list& gradients) const;
  /// Whether this backward pass must show the whole gradient of an output that leads to another.
  [[nodiscard]] bool is_observed();
  /// Throws unless a backward pass from this output can still be replayed.
  void check_replayable(std::size_t output) const;
  void note_spent(std::size_t output);
  [[nodiscard]] std::shared_ptr<Replay> replay();
  void check_unchanged(std::size_t source) const;

  std::shared_ptr<Differentiable> subject_;
  std::shared_ptr<const JointPlan> joint_;
  std::shared_ptr<Tape> tape_;
  int threads_;
  /// As they were before the run, but for weights that were changed since.
  torch::autograd::variable_list sources_;
  struct Seen {
    std::uint32_t version;
    /// It keeps the storage's address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  };
  std::vector<Seen> seen_;
  /// By output. Outputs that eager computes apart can go backward one after the other, each freeing its own graph.
  std::vector<bool> is_spent_;
  std::vector<bool> last_seeded_;
  /// Without it, an output that is kept would make the weights look lent, and so have them read on every call.
  std::optional<OwnReferences> references_;
  at::Tensor generator_state_;
  /// Of the outputs that lead to others.
  std::vector<c10::weak_intrusive_ptr<Node>> inner_taps_;
  /// What is known of the backward pass that came last.
  int graph_task_ = -1;
  bool is_observed_ = false;
  std::shared_ptr<Replay> replay_;
};

/// One tensor's own place in autograd's graph, in front of what computed it. Hooks and `autograd.grad` find there the
/// tensor's whole gradient, also where it leads to another output of the same plan.
class Tap final : public torch::autograd::Node {
 public:
  /// `depth` is above the `topological_nr` of all that the tensor is computed from. The tap can then get its edges
  /// after other nodes have come to depend on it.
  Tap(const at::Tensor& tensor, std::uint64_t depth);

  /// Passes its gradient on to one edge.
  void lead_to(torch::autograd::Edge edge) { next_edges_ = {std::move(edge)}; }
  [[nodiscard]] std::uint64_t depth() const { return topological_nr_; }
  [[nodiscard]] std::string name() const override { return "KilnResult"; }

 private:
  friend class Backward;
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override;

  /// Its first edge leads there, and the others to the taps of the outputs upstream.
  Backward* backward_ = nullptr;
};

/// Whether hooks for saved tensors are set, as by activation checkpointing, or anomalies are detected. Autograd must
/// then see each op.
bool is_autograd_observed();

/// Gives the floating-point outputs a backward that throws `kiln::Error(message)`, so that none is silently detached
/// from `sources`. An output that is one of `sources` is left alone.
void attach_failing_backward(const std::string& message, std::span<const at::Tensor> sources,
                             std::vector<at::Tensor>& outputs);

}  // namespace kiln::runtime
