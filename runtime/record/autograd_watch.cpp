#include "runtime/record/autograd_watch.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace kiln::record {

using torch::autograd::Node;

namespace {

/// Whether `has_it` holds for any of the nodes from `first_node` on that lead to the tensors.
template <typename Predicate>
bool any_node_of(std::span<const at::Tensor> tensors, std::uint64_t first_node, const Predicate& has_it) {
  std::vector<Node*> pending;
  pending.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) pending.push_back(tensor.grad_fn().get());
  std::unordered_set<const Node*> seen;
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->sequence_nr() < first_node || node->num_outputs() == 0) continue;
    if (!seen.insert(node).second) continue;
    if (has_it(*node)) return true;
    for (const torch::autograd::Edge& edge : node->next_edges()) pending.push_back(edge.function.get());
  }
  return false;
}

}  // namespace

bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() || !node.tensor_pre_hooks().empty() ||
         !node.retains_grad_hooks().empty();
}

AutogradWatch::AutogradWatch()
    : began_enabled_(c10::GradMode::is_enabled()),
      replayable_(began_enabled_),
      graph_task_(torch::autograd::get_current_graph_task_id()),
      first_node_(at::sequence_number::peek()),
      next_node_(first_node_) {}

bool AutogradWatch::in_backward() const { return torch::autograd::get_current_graph_task_id() != graph_task_; }

void AutogradWatch::before_op() {
  if (at::sequence_number::peek() != next_node_ && !has_model_returned_) ran_custom_function_ = true;
  // Such hooks may round what is saved, or drop it to save memory as a checkpoint does.
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) replayable_ = false;
}

void AutogradWatch::after_op() { next_node_ = at::sequence_number::peek(); }

void AutogradWatch::after_model() {
  before_op();
  has_model_returned_ = true;
}

void AutogradWatch::note_backward() {
  const int task = torch::autograd::get_current_graph_task_id();
  if (std::exchange(last_backward_, task) == task || torch::autograd::get_current_graph_task_keep_graph()) return;
  for (const Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) freed_.insert(node->sequence_nr());
}

bool AutogradWatch::is_replayable(std::span<const at::Tensor> outputs) const {
  // Hooks on the run's own nodes are not in the trace. Older nodes and the leaves' are reached by a replay as well.
  return replayable_ && !ran_custom_function_ && !any_node_of(outputs, first_node_, has_hooks);
}

bool AutogradWatch::is_spent(std::span<const at::Tensor> outputs) const {
  const auto is_freed = [&](const Node& node) { return freed_.contains(node.sequence_nr()); };
  return last_backward_ != graph_task_ && std::ranges::all_of(outputs, [&](const at::Tensor& output) {
           return output.is_leaf() || any_node_of({&output, 1}, first_node_, is_freed);
         });
}

}  // namespace kiln::record
