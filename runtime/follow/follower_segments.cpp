// The part of the follower that adds ops to the open segment.

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <algorithm>
#include <utility>

#include "runtime/follow/deferred.h"
#include "runtime/follow/follower.h"
#include "runtime/follow/foresight.h"
#include "runtime/follow/index_checks.h"
#include "runtime/follow/lesson.h"
#include "runtime/plan/tensors.h"

namespace kiln::follow {
namespace {

/// About what learning an op costs beyond eager's, in nanoseconds.
constexpr std::int64_t kLearningAnOp = 5000;

/// These bound the time to compile a segment, and the memory that it keeps from being freed.
constexpr std::int64_t kMostOpsInASegment = 2048;
constexpr std::int64_t kMostFreshBytes = 64 << 20;
/// An op that has come with so many different arguments at one place will come with yet others.
constexpr std::size_t kMostBranches = 8;
/// A long call whose ops keep changing would otherwise pay for learning them all.
constexpr std::int64_t kMostOpsLearned = 4096;

void replace_arguments(std::vector<c10::IValue>& stack, std::size_t count, std::span<c10::IValue> results) {
  torch::jit::drop(stack, count);
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

bool are_made_alike(const KnownOp::Result& a, const KnownOp::Result& b) {
  return a.kind == b.kind && a.argument == b.argument && a.bytes == b.bytes && a.needs_gradient == b.needs_gradient &&
         a.layout.sizes.size() == b.layout.sizes.size();
}

void want_all(Segment& segment, c10::ArrayRef<c10::IValue> results) {
  for (const c10::IValue& result : results)
    for_each_tensor(result, [&](const at::Tensor& tensor) { segment.want(Deferred::of(tensor)->place.cell); });
}

c10::Storage storage_without_data(std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes), c10::DataPtr(nullptr, c10::kCPU),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

}  // namespace

bool Follower::add_to_segment(const c10::OperatorHandle& op, const OpFacts& facts, Stack& stack,
                              c10::function_ref<void()> run) {
  const auto arguments = torch::jit::last(stack, facts.argument_count);
  for (;;) {
    bool uses_segment = false;
    bool has_tensors = false;
    bool is_bookkeeping = true;
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        const Deferred* deferred = Deferred::of(tensor);
        const bool is_of_segment = deferred != nullptr && &deferred->segment() == segment_.get();
        if (deferred != nullptr && !is_of_segment) deferred->demand();
        uses_segment |= is_of_segment;
        has_tensors = true;
        is_bookkeeping = is_bookkeeping && tensor.unsafeGetTensorImpl()->key_set().has(c10::DispatchKey::CPU) &&
                         tensor.numel() == 1 &&
                         std::ranges::count(made_, allocation_of(tensor), &Made::allocation) != 0;
      });
    }
    // Ops on a number that was just drawn or picked usually serve the host's next decision.
    if (!uses_segment && (facts.kind == OpFacts::Kind::MakesViews || (has_tensors && is_bookkeeping))) return false;

    Segment::Lock lock = open_segment();
    if (!lock) continue;
    OpKey key(op, facts, arguments, *segment_, progress_.values);
    if (!key.is_complete) return false;
    std::vector<ir::Layout> layouts;
    const auto [known, may_defer] = recall(op, key, arguments, layouts);
    if (!may_defer) return false;
    if (known != nullptr && !segment_->has_caught_up) return defer(*known, key, layouts, facts, stack, std::move(lock));
    if (known == nullptr) {
      const bool has_many_branches =
          segment_->last != nullptr && OpTree::count_alike(*segment_->last, key.words) >= kMostBranches;
      if (has_many_branches || ++ops_learned_ > kMostOpsLearned) return false;
    }
    return learn(op, key, facts, stack, run, std::move(lock));
  }
}

Follower::Recalled Follower::recall(const c10::OperatorHandle& op, OpKey& key, c10::ArrayRef<c10::IValue> arguments,
                                    std::vector<ir::Layout>& layouts) const {
  for (bool has_form = false;; has_form = true) {
    const KnownOp* known = tree_->find(segment_->last, key.words, key.hash);
    if (known == nullptr) return {};
    if (known->runs_at_once || std::ranges::equal(known->given, key.given)) return {known, !known->runs_at_once};
    std::optional<Foreseen> foreseen = foresee(*known, op, key, arguments);
    if (foreseen && foreseen->has_learned_form) {
      layouts = std::move(foreseen->layouts);
      return {known};
    }
    if (!foreseen || has_form) return {known, /*may_defer=*/false};
    key.refine(foreseen->form);
  }
}

/// The lock is empty where the segment had closed, so that its results are operands from now on.
Segment::Lock Follower::open_segment() {
  if (!segment_) {
    segment_ = std::make_shared<Segment>(tree_, *occasion_);
    segment_->has_caught_up = !occasion_->defers;
    segment_->enlist();
  }
  if (Segment::Lock lock = segment_->lock(); segment_->is_open()) return lock;
  retire_segment();
  return {};
}

bool Follower::defer(const KnownOp& known, const OpKey& key, Layouts layouts, const OpFacts& facts, Stack& stack,
                     Segment::Lock lock) {
  Segment& segment = *segment_;
  const std::size_t tensor_count = segment.operands.tensors.size();
  const std::size_t number_count = segment.operands.numbers.size();
  const std::size_t cell_count = segment.cells.size();
  const std::size_t tap_count = segment.taps.size();
  Extents& extents = segment.operands.extents;
  const std::size_t integer_count = extents.integers.size();
  const std::size_t stride_count = extents.strides.size();
  const auto arguments = torch::jit::last(stack, facts.argument_count);
  const bool may_raise = known.may_raise && !is_sure_to_succeed(known, arguments, segment);
  // If it failed, the tensor that it writes would be left with a history that leads nowhere.
  if (may_raise && known.moves_version && key.needs_gradients) return false;
  const bool must_close = append(known, key) || may_raise;
  Results results = results_of(known, key, layouts, {});
  if (known.moves_version) key.tensors.front()->unsafeGetTensorImpl()->bump_version();
  // The last op computes the segment itself, so that a lock which the model holds is still held.
  if (must_close || (known.was_last_after == ops_seen_ && !occasion_->is_probe)) {
    try {
      if (may_raise) want_all(segment, results);
      segment.close({.wants_all = must_close && !may_raise, .arguments = arguments});
    } catch (const c10::Error&) {
      if (!may_raise) throw;
      // Eager's own op is left to raise the error, and to write what it writes before that.
      segment.last = known.parent;
      segment.operands.tensors.resize(tensor_count);
      segment.operands.numbers.resize(number_count);
      extents.integers.resize(integer_count);
      extents.strides.resize(stride_count);
      segment.cells.erase(segment.cells.begin() + static_cast<std::ptrdiff_t>(cell_count), segment.cells.end());
      segment.taps.resize(std::min(tap_count, segment.taps.size()));
      segment.abandon();
      return false;
    }
    // Memory that can change unseen must not be read again.
    if (must_close && !segment.is_finished() && segment.reads_exposed_memory) segment.settle();
  }
  lock.unlock();
  replace_arguments(stack, facts.argument_count, results);
  return true;
}

bool Follower::learn(const c10::OperatorHandle& op, const OpKey& key, const OpFacts& facts, Stack& stack,
                     c10::function_ref<void()> run, Segment::Lock lock) {
  Segment& segment = *segment_;
  // The key points into the arguments, which the op takes off the stack.
  const Stack arguments(stack.end() - static_cast<std::ptrdiff_t>(facts.argument_count), stack.end());
  const OpKey kept(op, facts, arguments, segment, progress_.values);
  Lesson lesson(op, facts, arguments, key, segment, progress_.values, progress_.storages);
  tally_.gain -= kLearningAnOp;
  if (!lesson.may_defer()) {
    tree_->add(std::move(lesson).finish());
    lock.unlock();
    return false;
  }
  segment.catch_up();
  lock.unlock();
  run();

  const auto computed = torch::jit::last(stack, facts.return_count);
  lesson.observe(computed, facts, kept, arguments);
  std::unique_ptr<KnownOp> learned = std::move(lesson).finish();
  const std::vector<KnownOp::Result> seen = learned->runs_at_once ? std::vector<KnownOp::Result>() : learned->results;
  const KnownOp& known = *tree_->add(std::move(learned));
  lock = segment.lock();
  if (known.runs_at_once || !segment.is_open() || !std::ranges::equal(seen, known.results, are_made_alike)) {
    // The results may lie in a cell, or have changed one, without the segment's knowing.
    const bool uses_segment =
        std::ranges::any_of(kept.tensors, [&](const at::Tensor* one) { return is_pending(*one); });
    if (uses_segment) segment.abandon();
    lock.unlock();
    note_made(computed);
    return true;
  }
  const std::size_t first_new = segment.operands.tensors.size();
  const bool may_raise = known.may_raise && !is_sure_to_succeed(known, arguments, segment);
  const bool must_close = append(known, kept) || may_raise;
  for (const at::Tensor* tensor : kept.tensors) {
    if (!is_pending(*tensor)) arm(*tensor);
  }
  segment.checksum_operands(first_new);
  std::vector<ir::Layout> layouts(seen.size());
  std::ranges::transform(seen, layouts.begin(), &KnownOp::Result::layout);
  Results results = results_of(known, kept, layouts, computed);
  if (must_close) {
    if (may_raise) want_all(segment, results);
    segment.close({.wants_all = !may_raise});
  }
  lock.unlock();
  replace_arguments(stack, facts.return_count, results);
  return true;
}

bool Follower::append(const KnownOp& known, const OpKey& key) {
  Segment& segment = *segment_;
  segment.reads_exposed_memory |= known.ends_segment;
  segment.trains |= key.needs_gradients;
  Extents& extents = segment.operands.extents;
  for (const OpKey::NewOperand& operand : key.new_operands) {
    if (operand.tensor == nullptr) {
      segment.operands.numbers.push_back(operand.number);
      continue;
    }
    const bool is_at_risk = is_exposed(*operand.tensor);
    const bool is_copied = is_at_risk && is_worth_a_copy(*operand.tensor);
    const at::Tensor copy = is_copied ? runtime::copy_of(*operand.tensor) : at::Tensor();
    const at::Tensor& tensor = is_copied ? copy : *operand.tensor;
    const bool is_new = is_copied || is_fresh(tensor);
    segment.reads_exposed_memory |= is_at_risk && !is_copied;
    if (is_new) progress_.fresh_bytes += static_cast<std::int64_t>(tensor.nbytes());
    if (!is_copied) arm(tensor);
    segment.operands.tensors.push_back({tensor, storage_of(tensor), tensor.storage_offset(), operand.number.value,
                                        &known, &known.values[&operand - key.new_operands.data()], is_new,
                                        operand.history});
    extents.add(tensor.sizes(), tensor.strides(), 0);
  }
  extents.integers.insert(extents.integers.end(), key.integers.begin(), key.integers.end());
  segment.last = &known;
  last_added_after_ = ops_seen_;
  progress_.values += static_cast<ir::ValueId>(known.values.size());
  progress_.storages += static_cast<ir::StorageId>(known.storages.size());
  progress_.saving += known.saving;
  return segment.reads_exposed_memory || known.forks || known.depth >= kMostOpsInASegment ||
         progress_.fresh_bytes > kMostFreshBytes;
}

void Follower::arm(const at::Tensor& operand) {
  c10::StorageImpl& storage = *allocation_of(operand);
  if (storage.has_materializer()) return;
  record::Tripwire::arm(storage);
  // A parameter keeps the hook, which every call would otherwise set again.
  if (is_parameter(operand)) return;
  if (armed_.size() == armed_.capacity()) {
    armed_.erase(std::ranges::remove_if(armed_, &WeakStorage::expired).begin(), armed_.end());
  }
  armed_.push_back(storage_of(operand).getWeakStorageImpl());
}

Follower::Results Follower::results_of(const KnownOp& known, const OpKey& key, Layouts layouts,
                                       c10::ArrayRef<c10::IValue> computed) {
  using enum KnownOp::Result::Kind;
  c10::SmallVector<const at::Tensor*, 4> eagers;
  for (const c10::IValue& result : computed)
    for_each_tensor(result, [&](const at::Tensor& one) { eagers.push_back(&one); });
  const ir::ValueId first_value = progress_.values - static_cast<ir::ValueId>(known.values.size());

  std::size_t next = 0;
  const auto with_history = [&](at::Tensor result, std::size_t index) {
    if (!known.results[index].needs_gradient) return result;
    if (eagers.empty()) {
      segment_->add_tap(result, key.depth + 1);
    } else if (!result.is_same(*eagers[index])) {
      // What autograd has saved of eager's result must notice a write to this one.
      if (!result.is_view())
        result.unsafeGetTensorImpl()->set_version_counter(eagers[index]->unsafeGetTensorImpl()->version_counter());
      torch::autograd::impl::set_gradient_edge(result, torch::autograd::impl::gradient_edge(*eagers[index]));
    }
    return result;
  };
  const auto make = [&](const ir::Argument& result) -> at::Tensor {
    const auto* ref = std::get_if<ir::ValueRef>(&result.value);
    if (ref == nullptr) return {};
    const std::size_t index = next++;
    const KnownOp::Result& how = known.results[index];
    const KnownValue& value = known.values[ref->id - first_value];
    const ir::Layout& layout = layouts.empty() ? how.layout : layouts[index];
    segment_->operands.extents.add(layout.sizes, layout.strides, layout.offset);
    c10::intrusive_ptr<Deferred> made;
    if (how.kind == New) {
      const std::int64_t bytes =
          how.bytes != 0 ? how.bytes : ir::element_count(layout.sizes) * ir::size_of(value.dtype);
      c10::Storage storage = eagers.empty() ? storage_without_data(bytes) : storage_of(*eagers[index]);
      const Deferred::Place place{ref->id, static_cast<std::int32_t>(segment_->cells.size())};
      segment_->cells.push_back({storage.getWeakStorageImpl(), ref->id, &value});
      made = c10::make_intrusive<Deferred>(std::move(storage), value.dtype, layout, segment_, place);
      made->made_after = ops_seen_;
      return with_history(at::Tensor(std::move(made)), index);
    }
    const at::Tensor& base = *key.tensors[how.argument];
    Deferred::Place& place = Deferred::of(base)->place;
    if (how.kind == Same) {
      place.value = ref->id;
      return with_history(base, index);
    }
    made = c10::make_intrusive<Deferred>(base, layout, segment_, Deferred::Place{ref->id, place.cell});
    made->made_after = ops_seen_;
    if (how.kind == Alias && !base.is_inference())
      made->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
    at::Tensor view(std::move(made));
    return how.kind == View
               ? with_history(torch::autograd::as_view(base, view, true, true, nullptr, nullptr, how.creation), index)
               : view;
  };

  Results results;
  for (const ir::Argument& result : known.node.results) {
    if (const auto* items = std::get_if<ir::Argument::List>(&result.value)) {
      c10::List<at::Tensor> list;
      for (const ir::Argument& item : *items) list.push_back(make(item));
      results.emplace_back(std::move(list));
    } else {
      results.emplace_back(make(result));
    }
  }
  return results;
}

}  // namespace kiln::follow
