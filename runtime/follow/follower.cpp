#include "runtime/follow/follower.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/dropout_native.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "runtime/follow/deferred.h"
#include "runtime/follow/segment_planner.h"
#include "runtime/plan/profile.h"
#include "runtime/support/interrupted.h"

namespace kiln::follow {
namespace {

/// Rough costs in nanoseconds, beyond eager's: of seeing an op, and of starting a plan.
constexpr std::int64_t kSeeingAnOp = 800;
constexpr std::int64_t kStartingAPlan = 3000;

/// How many of the latest tensors that ops made at once are remembered.
constexpr std::size_t kMostMade = 64;

}  // namespace

Follower::Follower(const Occasion& occasion, std::span<const at::Tensor> inputs, bool takes_footprint)
    : occasion_(&occasion),
      inputs_(inputs),
      footprint_(takes_footprint ? &tally_.footprint : nullptr),
      tree_(occasion.planner->tree()),
      outer_backward_pass_(torch::autograd::get_current_graph_task_id()) {}

FollowedRun Follower::run(c10::function_ref<void()> model) {
  try {
    {
      const record::Interception interception(static_cast<OpObserver&>(*this));
      model();
    }
    if (occasion_->is_probe) {
      // The plan that a real call builds will then be one for all sizes.
      if (segment_ && segment_->last != nullptr) tree_->ending_at(*segment_->last).note_sighting(segment_->operands);
      return {};
    }
    if (segment_) {
      const Segment::Lock lock = segment_->lock();
      if (segment_->is_open() && last_added_after_ == ops_seen_ && segment_->last != nullptr &&
          segment_->last->was_last_after != ops_seen_) {
        segment_->last->was_last_after = ops_seen_;
      }
      std::optional<runtime::Account::ModelsOwn> own_time;
      if (occasion_->is_recorded) own_time.emplace();
      segment_->close({.wants_all = true, .ends_call = true});
    }
  } catch (const runtime::Interrupted&) {
    finish(/*may_compute=*/false);
    throw;
  } catch (const std::exception&) {
    finish(/*may_compute=*/true);
    throw;
  } catch (...) {
    // It may be the unwinding that ends a daemon thread, after which the host's lock cannot be had.
    finish(/*may_compute=*/false);
    throw;
  }
  settle_all();
  finish(/*may_compute=*/true);
  occasion_->planner->note_segments_of_call(tally_.plans_run + tally_.unplanned);
  return std::move(tally_);
}

void Follower::settle_all() {
  retire_segment();
  for (const auto& segment : unfinished_) {
    const Segment::Lock lock = segment->lock();
    segment->settle();
  }
}

void Follower::let_go_of_operands() {
  auto* follower = static_cast<Follower*>(record::Interception::follower());
  if (follower == nullptr || record::Interception::is_inside_op()) return;
  if (follower->segment_) {
    const Segment::Lock lock = follower->segment_->lock();
    follower->segment_->close({.wants_all = true});
  }
  follower->settle_all();
  follower->retire_segment();
}

/// What an error keeps alive says nothing of what later calls will want.
void Follower::finish(bool may_compute) {
  if (segment_) unfinished_.push_back(std::exchange(segment_, nullptr));
  for (const auto& segment : unfinished_) {
    const Segment::Lock lock = segment->lock();
    segment->detach();
  }
  if (!may_compute) return;
  for (const auto& segment : std::exchange(unfinished_, {})) {
    Segment::Lock lock = segment->lock();
    if (!segment->is_finished()) segment->catch_up();
    segment->release(std::move(lock));
  }
  for (const WeakStorage& armed : std::exchange(armed_, {})) {
    if (const auto storage = armed.lock()) record::Tripwire::disarm(*storage);
  }
}

void Follower::on_op(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run) {
  const OpFacts facts = facts_of(op);
  tally_.gain -= kSeeingAnOp;
  if (is_within_op_) return take_op(op, facts, stack, run);
  ++ops_seen_;
  if (footprint_ != nullptr) add_to_footprint(op, torch::jit::last(stack, facts.argument_count));
  if (torch::autograd::get_current_graph_task_id() != outer_backward_pass_) {
    note_backward_pass();
  } else if (is_past_backward_) {
    is_past_backward_ = !c10::GradMode::is_enabled();
  }
  if (!facts.is_dropout || !follow_parts_of_dropout(stack)) take_op(op, facts, stack, run);
  if (segment_ && std::ranges::binary_search(occasion_->clock_reads, ops_seen_)) {
    const Segment::Lock lock = segment_->lock();
    segment_->close({});
  }
  if (footprint_ == nullptr || (facts.kind != OpFacts::Kind::ReadsToHost && !facts.sizes_may_vary)) return;
  for (const c10::IValue& result : torch::jit::last(stack, facts.return_count)) {
    footprint_->add_read(result);
    for_each_tensor(result, [&](const at::Tensor& tensor) { footprint_->add_read(tensor.numel()); });
  }
}

void Follower::take_op(const c10::OperatorHandle& op, const OpFacts& facts, Stack& stack,
                       c10::function_ref<void()> run) {
  const bool may_defer = facts.kind == OpFacts::Kind::Computes || facts.kind == OpFacts::Kind::MakesViews;
  if (at::Tensor view = facts.is_transpose ? transposed_weight(stack.back().toTensor()) : at::Tensor();
      view.defined()) {
    stack.back() = std::move(view);
    note_made(stack.back());
  } else if (!may_defer || is_past_backward_ || !add_to_segment(op, facts, stack, run)) {
    run_at_once(op, facts, stack, run);
  }
}

/// A pass that is given its gradient shows no op before it begins, so later calls end their segment in time.
void Follower::note_backward_pass() {
  if (std::exchange(is_past_backward_, true) || !segment_) return;
  const Segment::Lock lock = segment_->lock();
  if (segment_->is_open() && segment_->trains) segment_->last->forks = true;
}

/// The mask is drawn at once, and the product with it goes on with the segment.
bool Follower::follow_parts_of_dropout(Stack& stack) {
  const auto arguments = torch::jit::last(stack, 3);
  if (occasion_->is_recorded || !arguments[2].toBool() || arguments[1].toDouble() == 0 ||
      !is_pending(arguments[0].toTensor()))
    return false;
  is_within_op_ = true;
  const auto restore = c10::make_scope_exit([&] { is_within_op_ = false; });
  const record::Interception::Reentry followed;
  at::Tensor result = at::native::dropout(arguments[0].toTensor(), arguments[1].toDouble(), /*train=*/true);
  torch::jit::drop(stack, 3);
  stack.emplace_back(std::move(result));
  return true;
}

void Follower::run_at_once(const c10::OperatorHandle& op, const OpFacts& facts, Stack& stack,
                           c10::function_ref<void()> run) {
  const auto arguments = torch::jit::last(stack, facts.argument_count);
  const auto for_each_deferred = [&](const auto& visit) {
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (const Deferred* deferred = Deferred::of(tensor)) visit(*deferred);
      });
    }
  };
  if (facts.kind != OpFacts::Kind::ReadsNoElements) {
    if (segment_) {
      const Segment::Lock lock = segment_->lock();
      // Where the host may branch, a segment that went on would need a plan for each way through all the branches.
      bool must_close = facts.kind == OpFacts::Kind::ReadsToHost;
      for_each_deferred([&](const Deferred& deferred) {
        if (&deferred.segment() != segment_.get()) return;
        segment_->want(deferred.place.cell);
        must_close = true;
      });
      if (must_close) segment_->close({.arguments = arguments});
    }
    for_each_deferred([](const Deferred& deferred) { deferred.demand(); });
  }
  for (std::size_t i = 0; facts.writes != 0 && i < arguments.size(); ++i) {
    if ((facts.writes & bit_of(i)) == 0) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (segment_) segment_->stop_reading(allocation_of(tensor));
      for (const auto& segment : unfinished_) segment->stop_reading(allocation_of(tensor));
    });
  }

  const bool computes = facts.kind != OpFacts::Kind::ReadsNoElements && facts.kind != OpFacts::Kind::MakesViews;
  if (computes && (ops_learned_ > 0 || occasion_->is_recorded)) tally_.left_to_aten.push_back(&op.schema());
  runtime::StepProfiler* profiler = computes ? runtime::StepProfiler::current() : nullptr;
  runtime::Stopwatch watch(profiler);
  run();
  if (profiler != nullptr) watch.lap(profiler->step_for_op(c10::toString(op.operator_name())));
  note_made(torch::jit::last(stack, facts.return_count));
}

void Follower::note_made(c10::ArrayRef<c10::IValue> results) {
  for (const c10::IValue& result : results) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      // A view of a weight is as old as the weight.
      const bool owns_memory = storage_of(tensor) && storage_of(tensor).use_count() == 1;
      const Made made{tensor.unsafeGetTensorImpl(), owns_memory ? allocation_of(tensor) : nullptr, ops_seen_};
      made_.size() < kMostMade ? made_.push_back(made) : void(made_[made_count_ % kMostMade] = made);
      ++made_count_;
    });
  }
}

void Follower::retire_segment() {
  if (segment_) {
    tally_.plans_run += segment_->ran_plan ? 1 : 0;
    tally_.unplanned += segment_->lacked_plan ? 1 : 0;
    if (!segment_->failure.empty()) tally_.failure = segment_->failure;
    if (segment_->ran_plan && !segment_->has_caught_up) tally_.gain += progress_.saving;
    if (segment_->last != nullptr) tally_.gain -= kStartingAPlan;
    unfinished_.push_back(std::exchange(segment_, nullptr));
  }
  progress_ = {};
  const auto release_if_finished = [](const std::shared_ptr<Segment>& segment) {
    Segment::Lock lock = segment->lock();
    if (!segment->is_finished()) return false;
    segment->release(std::move(lock));
    return true;
  };
  unfinished_.erase(std::ranges::remove_if(unfinished_, release_if_finished).begin(), unfinished_.end());

  // A loop that keeps a tensor of each turn wants them all.
  constexpr std::size_t kMostUnfinished = 32;
  if (unfinished_.size() > kMostUnfinished) {
    const Segment::Lock lock = unfinished_.front()->lock();
    unfinished_.front()->settle();
  }
}

bool Follower::is_pending(const at::Tensor& tensor) const {
  const Deferred* deferred = Deferred::of(tensor);
  return deferred != nullptr && &deferred->segment() == segment_.get();
}

bool Follower::is_fresh(const at::Tensor& tensor) const {
  const c10::StorageImpl* allocation = allocation_of(tensor);
  if (std::ranges::find(inputs_, allocation, allocation_of) != inputs_.end()) return true;
  if (is_parameter(tensor)) return false;
  return Deferred::of(tensor) != nullptr || (tensor.is_view() && Deferred::of(tensor._base()) != nullptr) ||
         std::ranges::count(made_, allocation, &Made::allocation) != 0;
}

void Follower::add_to_footprint(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  footprint_->add_op(reinterpret_cast<std::uintptr_t>(&op.schema()));
  const auto add_tensor = [&](const at::Tensor& tensor) {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    const auto input = std::ranges::find(inputs_, impl, &at::Tensor::unsafeGetTensorImpl);
    if (input != inputs_.end()) return footprint_->add_op(inputs_.begin() - input - 1);
    const Deferred* deferred = Deferred::of(tensor);
    if (deferred != nullptr && deferred->segment().belongs_to(*occasion_))
      return footprint_->add_op(deferred->made_after);
    std::int64_t made_after = 0;
    for (const Made& made : made_) made_after = std::max(made_after, made.tensor == impl ? made.after : 0);
    made_after != 0 ? footprint_->add_op(made_after) : footprint_->others.push_back(impl);
  };
  for (const c10::IValue& argument : arguments) {
    footprint_->add_argument(argument);
    for_each_tensor(argument, add_tensor);
  }
}

}  // namespace kiln::follow
