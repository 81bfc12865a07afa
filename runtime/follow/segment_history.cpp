// The part of a segment that gives its results a history, where they need gradients.

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>

#include "runtime/autograd/joint.h"
#include "runtime/follow/deferred.h"
#include "runtime/follow/segment.h"
#include "runtime/follow/segment_planner.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/autograd_watch.h"

namespace kiln::follow {
namespace {

using runtime::Tap;
using torch::autograd::impl::gradient_edge;
using torch::autograd::impl::set_gradient_edge;

}  // namespace

void Segment::add_tap(const at::Tensor& result, std::uint64_t depth) {
  Deferred& deferred = *Deferred::of(result);
  deferred.tap = static_cast<std::int32_t>(taps.size());
  set_gradient_edge(result, {taps.emplace_back(c10::make_intrusive<Tap>(result, depth), deferred.place.value).node, 0});
}

bool Segment::knows_history_of(const Deferred& result) const {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(result.autograd_meta());
  if (meta != nullptr && meta->fw_grad_ && !meta->fw_grad_->empty()) return false;
  if (has_caught_up) return true;
  if (result.tap < 0) return meta == nullptr || !meta->requires_grad();
  const c10::intrusive_ptr<Tap>& tap = taps[result.tap].node;
  // A write to a view's base gives the view another history.
  const bool is_stale =
      meta->is_view_ && static_cast<const torch::autograd::DifferentiableViewMeta*>(meta)->get_attr_version() !=
                            result.version_counter().current_version();
  return meta->grad_fn_.get() == tap.get() && tap.use_count() == 2 && !is_stale && !record::has_hooks(*tap);
}

bool Segment::needs_history() const { return std::ranges::any_of(taps, &Tapped::is_alive); }

bool Segment::Tapped::is_alive() const { return node.use_count() > 1 || record::has_hooks(*node); }

std::shared_ptr<runtime::Differentiable> Segment::subject_for(std::span<const std::int32_t> wanted,
                                                              std::span<const ir::ValueId> tapped) const {
  ir::Shape key = operands.extents.integers;
  key.insert(key.end(), operands.extents.strides.begin(), operands.extents.strides.end());
  for (const Operands::Number& number : operands.numbers) key.push_back(number.bits);
  key.insert(key.end(), tapped.begin(), tapped.end());
  key.push_back(-1);
  key.insert(key.end(), wanted.begin(), wanted.end());

  return tree_->ending_at(*last).differentiables.at(key, [&] {
    ir::Recording recording = recording_up_to(*last, operands.extents);
    fix_numbers(recording.trace, operands.numbers);
    std::vector<runtime::Derivation::Source> sources;
    for (const Operands::Tensor& operand : operands.tensors) {
      recording.trace.inputs.push_back(operand.value);
      sources.push_back({.needs_gradient = operand.history.is_valid(), .is_capture = is_parameter(operand.tensor)});
    }
    for (const std::int32_t cell : wanted) recording.trace.outputs.push_back(cells[cell].value);
    recording.trace.outputs.insert(recording.trace.outputs.end(), tapped.begin(), tapped.end());
    std::vector<runtime::Derivation::Output> outputs(wanted.size());
    outputs.resize(recording.trace.outputs.size(), {.has_history = true, .is_delivered = false});

    auto subject = std::make_shared<runtime::Differentiable>();
    subject->derivation = std::make_shared<const runtime::Derivation>(recording, sources, outputs);
    subject->habits =
        occasion_->planner->joint_planner().habits_of(*subject->derivation, /*may_never_go_backward=*/false);
    subject->trace = std::move(recording.trace);
    return subject;
  });
}

bool Segment::run_joint_plan(std::span<const std::int32_t> wanted) {
  std::vector<ir::ValueId> tapped;
  std::vector<c10::intrusive_ptr<Tap>> by_output(wanted.size());
  for (const Tapped& one : taps) {
    if (!one.is_alive()) continue;
    tapped.push_back(one.value);
    by_output.push_back(one.node);
  }
  std::vector<at::Tensor> sources;
  torch::autograd::edge_list edges;
  for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
    sources.push_back(operands.as_used(i));
    edges.push_back(operands.tensors[i].history);
  }

  runtime::JointPlanner& planner = occasion_->planner->joint_planner();
  const auto subject = subject_for(wanted, tapped);
  if (subject->habits->keeps_replaying()) return false;
  runtime::JointPlanner::Found found{runtime::JointPlanner::ready_plan(*subject)};
  if (!found.plan && occasion_->may_compile) {
    using enum runtime::JointPlanner::Leave;
    const auto leave = occasion_->is_warm_up ? AtAnyCost : planner.usual_leave();
    found = planner.plan_for(*subject, sources, leave == IfItPays && occasion_->sizes_vary ? ForAllSizes : leave);
  }
  if (!found.plan) return false;

  const runtime::Account::Saving saving(occasion_->planner->account(), *found.plan->loan, last->depth);
  const auto history =
      c10::make_intrusive<runtime::Backward>(subject, sources, std::move(edges), found.plan, occasion_->threads);
  const runtime::PlanResult result =
      history->forward(sources, is_of_this_thread() ? occasion_->check_for_interrupt : nullptr);
  if (result.status != runtime::PlanResult::Status::Done) return false;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    fill(wanted[i], result.outputs[i]);
    cells[wanted[i]].is_done = true;
  }
  history->adopt(by_output);
  taps.clear();
  return true;
}

/// Each op's users take its result's tap for its history, so that a hook on any of them sees what it would in eager.
std::vector<at::Tensor> Segment::replay_under_autograd(const ir::Trace& trace) {
  const runtime::PlainAutograd plain;
  std::vector<at::Tensor> inputs;
  for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
    const at::Tensor& input = inputs.emplace_back(operands.as_used(i).tensor_data());
    if (operands.tensors[i].history.is_valid()) set_gradient_edge(input, operands.tensors[i].history);
  }
  auto next = taps.begin();
  const auto link = [&](std::size_t /*node*/, std::span<const at::Tensor> values) {
    for (; next != taps.end() && values[next->value].defined(); ++next) {
      next->node->lead_to(gradient_edge(values[next->value]));
      set_gradient_edge(values[next->value], {next->node, 0});
    }
  };
  std::vector<at::Tensor> results = runtime::interpret(trace, inputs, {}, {}, link).value();
  taps.clear();
  // Autograd may have saved a result, whose memory a cell would take.
  std::ranges::transform(results, results.begin(), runtime::copy_of);
  return results;
}

}  // namespace kiln::follow
