#include "runtime/autograd/history.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SavedTensorHooks.h>
#include <kiln/error.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/autograd/replay.h"
#include "runtime/plan/executable.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/autocast.h"
#include "runtime/record/autograd_watch.h"
#include "runtime/record/eligibility.h"
#include "runtime/record/interception.h"
#include "runtime/sizes/specs.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// Calls `visit(position)` for each output that is wanted and repeats no earlier one, once that can be given a history.
/// One that does repeat stays the same object.
void for_each_distinct(std::vector<at::Tensor>& outputs, c10::function_ref<bool(std::size_t)> is_wanted,
                       c10::function_ref<void(std::size_t)> visit) {
  const std::vector<std::size_t> firsts = first_positions(number_inputs(outputs));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (firsts[i] != i) {
      outputs[i] = outputs[firsts[i]];
    } else if (is_wanted(i)) {
      // A view takes its history from its base, so it cannot be given one.
      if (outputs[i].is_view()) outputs[i] = outputs[i].variable_data();
      visit(i);
    }
  }
}

bool is_laid_out_as(const at::Tensor& tensor, const ir::ObservedValue& value) {
  return record::unusual_external_kind(tensor) == nullptr &&
         tensor.scalar_type() == static_cast<c10::ScalarType>(value.dtype) && lies_as(tensor, value.layout);
}

at::Tensor default_generator_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

class FailingBackward final : public Node {
 public:
  FailingBackward(std::string message, edge_list&& edges) : Node(std::move(edges)), message_(std::move(message)) {}

  [[nodiscard]] std::string name() const override { return "KilnNotDifferentiable"; }
  variable_list apply(variable_list&& /*gradients*/) override { throw Error(message_); }

 private:
  std::string message_;
};

}  // namespace

Backward::Backward(std::shared_ptr<Differentiable> subject, std::span<const at::Tensor> sources, edge_list edges,
                   std::shared_ptr<const JointPlan> joint, int threads)
    : Node(std::move(edges)), subject_(std::move(subject)), joint_(std::move(joint)), threads_(threads) {
  const Derivation& derivation = *subject_->derivation;
  c10::SmallVector<at::Tensor, 16> weights;
  sources_.reserve(sources.size());
  seen_.reserve(sources.size());
  is_spent_.resize(derivation.outputs.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Derivation::Source& role = derivation.sources[i];
    // Eager lets the caller change an input that it did not save, and a replay needs it as it was.
    const bool may_change = !role.is_capture && joint_ && !joint_->is_held[i];
    if (role.is_written || may_change || sources[i].is_inference()) {
      sources_.push_back(copy_of(sources[i]));
    } else {
      // After `x += model(x)` this node is part of the input's history, which it must not keep alive in turn.
      sources_.push_back(role.is_capture ? weights.emplace_back(sources[i]) : sources[i].tensor_data());
    }
    seen_.push_back({version_of(sources_.back()), support::storage_of(sources_.back()).getWeakStorageImpl()});
  }
  references_.emplace(weights);
  // What eager's graph would not lead to must not run: a hook or a custom function there would be called.
  if (joint_ && std::ranges::equal(joint_->seeded, derivation.outputs, {}, {}, &Derivation::Output::has_history)) {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (!joint_->is_reached[i]) next_edges_[i] = {};
    }
  }
  if (derivation.is_random) generator_state_ = default_generator_state();
  subject_->habits->note_forward();
}

PlanResult Backward::forward(std::span<const at::Tensor> sources, c10::function_ref<void()> between_steps) {
  tape_ = std::make_shared<Tape>();
  return joint_->plan->run(sources, joint_->captures, threads_, joint_->symbols, between_steps, tape_.get());
}

void Backward::adopt(std::vector<at::Tensor>& outputs) {
  const Derivation& derivation = *subject_->derivation;
  const bool is_chained = derivation.has_chained_outputs();
  std::vector<c10::intrusive_ptr<Tap>> taps(is_chained ? outputs.size() : 0);
  for (std::size_t i = 0; i < outputs.size() && !is_chained; ++i) add_input_metadata(outputs[i]);
  const auto has_history = [&](std::size_t i) { return derivation.outputs[i].has_history; };
  for_each_distinct(outputs, has_history, [&](std::size_t i) {
    if (is_chained)
      taps[i] = c10::make_intrusive<Tap>(outputs[i], topological_nr_ + derivation.outputs[i].last_node + 1);
    torch::autograd::impl::set_gradient_edge(
        outputs[i], is_chained ? torch::autograd::Edge(taps[i], 0) : torch::autograd::Edge(getptr(), i));
  });
  if (is_chained) adopt(taps);
}

void Backward::adopt(std::span<const c10::intrusive_ptr<Tap>> taps) {
  std::vector<bool> is_inner(taps.size());
  for (std::uint32_t i = 0; i < taps.size(); ++i) {
    if (!taps[i]) {
      add_input_metadata(undefined_input());
      continue;
    }
    input_metadata_.push_back(taps[i]->input_metadata(0));
    taps[i]->lead_to({getptr(), i});
    taps[i]->backward_ = this;
    for (const std::size_t upstream : subject_->derivation->outputs[i].upstream) {
      taps[i]->next_edges_.emplace_back(taps[upstream], 0);
      if (!is_inner[upstream]) inner_taps_.emplace_back(c10::intrusive_ptr<Node>(taps[upstream]));
      is_inner[upstream] = true;
    }
  }
}

void Backward::release_variables() {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(last_seeded_, true) == 0) return;
  for (std::size_t i = 0; i < last_seeded_.size(); ++i) {
    if (last_seeded_[i]) note_spent(i);
  }
  tape_.reset();
  if (!std::ranges::equal(is_spent_, subject_->derivation->outputs, std::greater_equal(), {},
                          &Derivation::Output::has_history))
    return;
  references_.reset();
  sources_.clear();
}

void Backward::note_spent(std::size_t output) {
  if (is_spent_[output]) return;
  is_spent_[output] = true;
  for (const std::size_t upstream : subject_->derivation->outputs[output].upstream) note_spent(upstream);
}

void Backward::check_replayable(std::size_t output) const {
  TORCH_CHECK(!sources_.empty(), torch::autograd::ERR_BACKWARD_TWICE);
  const std::vector<bool>& reads = subject_->derivation->outputs[output].reads;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (reads[i]) check_unchanged(i);
  }
}

void Backward::check_unchanged(std::size_t source) const {
  TORCH_CHECK(version_of(sources_[source]) == seen_[source].version &&
                  support::allocation_of(sources_[source]) == seen_[source].storage._unsafe_get_target(),
              "one of the variables needed for gradient computation has been modified by an inplace operation: an "
              "argument or weight of a model compiled by kiln changed between forward and backward");
}

bool Backward::is_observed() {
  const int graph_task = torch::autograd::get_current_graph_task_id();
  if (std::exchange(graph_task_, graph_task) == graph_task) return is_observed_;
  replay_.reset();
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  return is_observed_ = std::ranges::any_of(inner_taps_, [&](const auto& weak) {
           const auto tap = weak.lock();
           if (!tap) return false;
           const auto info = wanted->find(tap.get());
           return record::has_hooks(*tap) || (info != wanted->end() && info->second.captures_);
         });
}

std::shared_ptr<Replay> Backward::replay() {
  const bool is_cut = is_observed();
  if (!replay_) replay_ = std::make_shared<Replay>(*subject_, sources_, next_edges_, generator_state_, is_cut);
  return replay_;
}

std::optional<variable_list> Backward::run_plan(const variable_list& gradients) const {
  variable_list inputs = sources_;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!joint_->is_held[i]) continue;
    check_unchanged(i);
    if (!is_laid_out_as(inputs[i], joint_->inputs[i])) return std::nullopt;
  }
  for (const at::Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    if (record::unusual_external_kind(gradient) != nullptr) return std::nullopt;
    const ir::ObservedValue& wanted = joint_->inputs[inputs.size()];
    inputs.push_back(is_laid_out_as(gradient, wanted)
                         ? gradient
                         : gradient.new_empty_strided(wanted.layout.sizes, wanted.layout.strides).copy_(gradient));
  }
  const record::WithoutAutocast as_recorded;
  PlanResult result = joint_->plan->run(inputs, joint_->captures, threads_, joint_->symbols, nullptr, tape_.get());
  if (result.status != PlanResult::Status::Done) return std::nullopt;
  variable_list of_sources(sources_.size());
  for (std::size_t i = 0; i < result.outputs.size(); ++i)
    of_sources[joint_->differentiated[i]] = std::move(result.outputs[i]);
  return of_sources;
}

variable_list Backward::apply(variable_list&& gradients) {
  const std::lock_guard lock(mutex_);
  std::vector<bool>& seeded = last_seeded_;
  seeded.resize(gradients.size());
  for (std::size_t i = 0; i < seeded.size(); ++i) {
    seeded[i] = gradients[i].defined();
    TORCH_CHECK(!seeded[i] || !is_spent_[i], torch::autograd::ERR_BACKWARD_TWICE);
  }
  if (std::ranges::count(seeded, true) == 0) return variable_list(num_outputs());

  // A recorder or a mode must see the ops.
  const bool is_plain =
      !c10::GradMode::is_enabled() && !record::Interception::is_recording() && record::active_mode() == nullptr;
  if (tape_ && seeded == joint_->seeded && is_plain && !is_observed()) {
    const record::Interception::Pause unfollowed;
    if (auto of_sources = run_plan(gradients)) {
      subject_->habits->note_compiled_backward();
      return std::move(*of_sources);
    }
  }
  subject_->habits->note_replay(is_observed() ? *subject_->habits->seeded() : seeded);
  for (std::size_t i = 0; i < seeded.size(); ++i) {
    if (seeded[i]) check_replayable(i);
  }
  const std::shared_ptr<Replay> replayed = replay();
  replay_.reset();
  return replayed->of_sources(gradients, [&](std::size_t i) { return task_should_compute_output(i); });
}

Tap::Tap(const at::Tensor& tensor, std::uint64_t depth) {
  add_input_metadata(tensor);
  topological_nr_ = depth;
}

variable_list Tap::apply(variable_list&& gradients) {
  TORCH_CHECK(
      num_outputs() > 0,
      "kiln: backward was called with a gradient of the caller's on a tensor whose ops were still deferred. Read "
      "one of its values first.");
  variable_list passed = std::move(gradients);
  if (num_outputs() > 1 && passed[0].defined()) {
    const std::lock_guard lock(backward_->mutex_);
    if (const std::size_t output = next_edge(0).input_nr; backward_->is_observed()) {
      backward_->check_replayable(output);
      std::ranges::move(backward_->replay()->of_upstream(output, passed[0]), std::back_inserter(passed));
    }
  }
  passed.resize(num_outputs());
  return passed;
}

bool is_autograd_observed() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty() || torch::autograd::AnomalyMode::is_enabled();
}

void attach_failing_backward(const std::string& message, std::span<const at::Tensor> sources,
                             std::vector<at::Tensor>& outputs) {
  const auto node = c10::make_intrusive<FailingBackward>(
      message, torch::autograd::collect_next_edges(c10::ArrayRef(sources.data(), sources.size())));
  const auto is_wanted = [&](std::size_t i) {
    return torch::autograd::isDifferentiableType(outputs[i].scalar_type()) &&
           std::ranges::none_of(sources, [&](const at::Tensor& source) { return source.is_same(outputs[i]); });
  };
  for_each_distinct(outputs, is_wanted, [&](std::size_t i) { torch::autograd::set_history(outputs[i], node); });
}

}  // namespace kiln::runtime
