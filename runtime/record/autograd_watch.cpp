#include "runtime/record/autograd_watch.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>
#include <vector>

namespace kiln::record {

using torch::autograd::Node;

AutogradWatch::AutogradWatch()
    : began_enabled_(c10::GradMode::is_enabled()),
      replayable_(began_enabled_),
      graph_task_(torch::autograd::get_current_graph_task_id()),
      first_node_(at::sequence_number::peek()),
      next_node_(first_node_) {}

bool AutogradWatch::in_backward() const { return torch::autograd::get_current_graph_task_id() != graph_task_; }

void AutogradWatch::before_op() {
  if (at::sequence_number::peek() != next_node_) ran_custom_function_ = true;
}

void AutogradWatch::after_op() { next_node_ = at::sequence_number::peek(); }

bool AutogradWatch::is_replayable(std::span<const at::Tensor> outputs) const {
  if (!replayable_ || ran_custom_function_) return false;
  std::vector<Node*> pending;
  pending.reserve(outputs.size());
  for (const at::Tensor& output : outputs) pending.push_back(output.grad_fn().get());

  // Hooks on the run's own nodes are not in the trace. Older nodes and the leaves' are reached by a replay as well.
  std::unordered_set<const Node*> seen;
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->sequence_nr() < first_node_ || node->num_outputs() == 0) continue;
    if (!seen.insert(node).second) continue;
    if (!node->pre_hooks().empty() || !node->post_hooks().empty() || !node->tensor_pre_hooks().empty() ||
        !node->retains_grad_hooks().empty()) {
      return false;
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) pending.push_back(edge.function.get());
  }
  return true;
}

}  // namespace kiln::record
