#include "runtime/follow/segment.h"

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "compiler/ir/internal_error.h"
#include "runtime/follow/segment_planner.h"
#include "runtime/plan/holders.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/interception.h"
#include "runtime/support/checksum.h"
#include "runtime/support/host_lock.h"
#include "runtime/support/memory.h"
#include "runtime/support/shards.h"

namespace kiln::follow {
namespace {

struct alignas(runtime::kCacheLineBytes) SegmentList {
  std::vector<Segment*> segments;
};

/// The segments that still read their operands. Each list is guarded by its shard's lock.
std::array<SegmentList, runtime::kShards>& reading_segments() {
  // Never destroyed: other threads may be following while the process exits.
  static auto* const lists = [] {
    record::Tripwire::tell_of_all_trips(Segment::before_write);
    // A child has only the thread that forked, and the others may have held their segments' locks.
    pthread_atfork(nullptr, nullptr, [] {
      for (SegmentList& list : reading_segments())
        std::erase_if(list.segments, [](const Segment* one) { return !one->is_of_this_thread(); });
    });
    return new std::array<SegmentList, runtime::kShards>;
  }();
  return *lists;
}

thread_local bool thread_is_computing = false;

/// Runs `work` as plain inference, whatever modes the code that needs its results has entered.
void compute(c10::function_ref<void()> work) {
  const record::Interception::Pause unobserved;
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set, c10::default_excluded_set);
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode no_grad(false);
  const bool was_computing = std::exchange(thread_is_computing, true);
  const auto restore = c10::make_scope_exit([&] { thread_is_computing = was_computing; });
  support::without_host_lock()(work);
}

std::uint64_t checksum_of(const Operands& operands, std::size_t position) {
  // Reading all weights twice would double the cost of a large model's call.
  const Operands::Tensor& operand = operands.tensors[position];
  if (operand.tensor.requires_grad() && !operand.is_fresh && !is_lent(operand.storage, /*known_holders=*/2)) return 0;
  return support::checksum(support::bytes_of(operands.borrowed(position)));
}

bool lies_as(const at::Tensor& tensor, const KnownValue& value, const Extents& extents) {
  const c10::IntArrayRef sizes = value.sizes_in(extents);
  if (tensor.sizes() != sizes) throw ir::InternalError("a deferred op's result has other sizes than were foreseen");
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1 && tensor.strides()[d] != value.strides_in(extents)[d]) return false;
  }
  return tensor.storage_offset() == value.offset_in(extents);
}

}  // namespace

std::uint64_t number_a_call() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local std::uint64_t calls = threads++ << 40;
  return ++calls;
}

Segment::Segment(std::shared_ptr<const OpTree> tree, const Occasion& occasion)
    : tree_(std::move(tree)), occasion_(&occasion), call_(occasion.call), shard_(runtime::this_shard()) {
  constexpr std::size_t kEnoughForASmallModel = 8;
  operands.tensors.reserve(kEnoughForASmallModel);
  cells.reserve(kEnoughForASmallModel);
  operands.extents.integers.reserve(8 * kEnoughForASmallModel);
  operands.extents.strides.reserve(8 * kEnoughForASmallModel);
}

Segment::~Segment() {
  if (tree_) leave_list();
}

void Segment::enlist() {
  auto& lists = reading_segments();
  const auto lock = runtime::lock_shard(shard_);
  lists[shard_].segments.push_back(this);
}

void Segment::leave_list() {
  auto& lists = reading_segments();
  const auto lock = runtime::lock_shard(shard_);
  std::erase(lists[shard_].segments, this);
}

Segment::Lock Segment::lock() const {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) support::without_host_lock()([&] { lock.lock(); });
  return lock;
}

bool Segment::is_running_an_op_here() const {
  return has_caught_up && is_of_this_thread() && record::Interception::is_inside_op();
}

void Segment::stop_reading(const c10::StorageImpl* storage) {
  const Lock held = lock();
  const auto lies_there = [&](const Operands::Tensor& one) { return one.storage.unsafeGetStorageImpl() == storage; };
  if (std::ranges::none_of(operands.tensors, lies_there)) return;
  close({.wants_all = true});
  settle();
}

void Segment::before_write(const c10::StorageImpl& storage) {
  if (thread_is_computing) return;
  std::vector<std::shared_ptr<Segment>> segments;
  for (std::size_t shard = 0; shard < runtime::kShards; ++shard) {
    const auto& list = reading_segments()[shard];
    const auto lock = runtime::lock_shard(shard);
    for (Segment* segment : list.segments) segments.push_back(segment->weak_from_this().lock());
  }
  for (const auto& segment : segments) {
    // Many ops ask for a mutable pointer to what they only read.
    if (segment && !segment->is_running_an_op_here()) segment->stop_reading(&storage);
  }
}

void Segment::demand(std::int32_t cell) {
  const Lock held = lock();
  if (cells.empty() || cells[cell].is_done) return;
  want(cell);
  close({});
  if (!cells[cell].is_done) catch_up();
  cells[cell].is_done = true;
}

void Segment::want(std::int32_t cell) { tree_->ending_at(*last).want(cell); }

void Segment::close(const Cause& cause) {
  if (!is_open_ || last == nullptr) return;
  operands.require_their_memory();
  Ending& ending = tree_->ending_at(*last);
  const auto is_alive = [&](std::int32_t cell) { return !cells[cell].storage.expired(); };
  auto known = ending.knowledge();
  for (std::int32_t cell = 0; cause.wants_all && cell < std::ssize(cells); ++cell) {
    if (!is_alive(cell) || std::ranges::binary_search(known->wanted, cell)) continue;
    ending.want(cell);
    known = ending.knowledge();
  }

  // Ops that have run already get the plan's results too, so that their call agrees with later ones to the bit.
  const bool may_compute = !has_caught_up || (is_of_this_thread() && operands_kept_their_values() && !trains);
  if (needs_history()) {
    compute([&] {
      ran_plan = occasion_ != nullptr && run_joint_plan(known->wanted);
      lacked_plan = !ran_plan;
      if (!ran_plan) replay();
    });
  } else if (may_compute && (last->may_raise || std::ranges::any_of(known->wanted, is_alive))) {
    compute([&] {
      auto variant = occasion_ != nullptr ? known->variant_for(operands) : nullptr;
      if (!variant && occasion_ != nullptr) variant = occasion_->planner->variant_for(*this, tree_, *occasion_, cause);
      ran_plan = variant && variant->plan && run_plan(*variant, cause);
      lacked_plan = !variant;
      if (variant && variant->failure) failure = variant->failure->reason;
      if (!ran_plan && !has_caught_up) replay();
    });
  } else if (known->variants.empty()) {
    ending.note_sighting(operands);
    lacked_plan = true;
  }
  for (const std::int32_t cell : known->wanted) cells[cell].is_done |= has_caught_up || !is_alive(cell);
  is_open_ = false;
  taps.clear();
}

void Segment::abandon() {
  is_open_ = false;
  catch_up();
}

void Segment::catch_up() {
  if (has_caught_up) return;
  if (last != nullptr) compute([&] { replay(); });
  has_caught_up = true;
  checksum_operands(0);
}

void Segment::settle() {
  for (std::int32_t cell = 0; cell < std::ssize(cells); ++cell) {
    if (cells[cell].is_done || cells[cell].storage.expired()) continue;
    want(cell);
    catch_up();
    cells[cell].is_done = true;
  }
}

bool Segment::is_finished() {
  return (!is_open_ || last == nullptr) && taps.empty() &&
         std::ranges::all_of(cells, [](const Cell& cell) { return cell.is_done || cell.storage.expired(); });
}

void Segment::release(Lock held) {
  leave_list();
  cells = {};
  checksums_ = {};
  // A tensor's last reference may need the host's lock.
  const Operands released = std::exchange(operands, {});
  const auto tree = std::exchange(tree_, nullptr);
  held.unlock();
}

void Segment::checksum_operands(std::size_t first) {
  if (!is_open_) return;
  checksums_.resize(operands.tensors.size());
  for (std::size_t i = first; i < checksums_.size(); ++i) checksums_[i] = checksum_of(operands, i);
}

/// A pointer that was taken earlier leaves no other sign. Later calls compute the op that read such memory at once.
bool Segment::operands_kept_their_values() {
  bool have_kept = true;
  for (std::size_t i = 0; i < checksums_.size(); ++i) {
    if (checksums_[i] == checksum_of(operands, i)) continue;
    operands.tensors[i].first_user->ends_segment = true;
    have_kept = false;
  }
  return have_kept;
}

bool Segment::run_plan(const Variant& variant, const Cause& cause) {
  const c10::SmallVector<at::Tensor, 8> inputs = variant.inputs_among(operands);
  c10::SmallVector<at::Tensor, 16> weights;
  for (const Variant::Weight& weight : variant.weights) weights.push_back(operands.as_used(weight.position));

  const auto count_references = [&](const void* object) {
    std::int64_t count = 0;
    // The operands and the lists above each hold a tensor, and so do the stack and the op's caller.
    for (const Operands::Tensor& operand : operands.tensors) {
      if (operand.tensor.unsafeGetTensorImpl() == object) count += 2;
      if (operand.storage.unsafeGetStorageImpl() == object) count += 1;
    }
    for (const c10::IValue& argument : cause.arguments) {
      if (argument.isTensor() && argument.unsafeToTensorImpl() == object) count += 2;
    }
    return count;
  };
  const runtime::ThreadsReferences own(count_references);
  const runtime::Account::Saving saving(occasion_->planner->account(), variant.usage->loan, last->depth);
  const runtime::PlanResult result =
      variant.plan->run(inputs, weights, occasion_->threads, variant.symbols_in(operands),
                        is_of_this_thread() ? occasion_->check_for_interrupt : nullptr);
  if (result.status != runtime::PlanResult::Status::Done) return false;
  for (std::size_t i = 0; i < variant.outputs.size(); ++i) {
    fill(variant.outputs[i], result.outputs[i]);
    cells[variant.outputs[i]].is_done = true;
  }
  occasion_->planner->note_run(variant);
  return true;
}

void Segment::replay() {
  operands.require_their_memory();
  ir::Trace trace = recording_up_to(*last, operands.extents).trace;
  std::vector<at::Tensor> inputs;
  for (std::size_t i = 0; i < operands.tensors.size(); ++i) {
    trace.inputs.push_back(operands.tensors[i].value);
    inputs.push_back(operands.borrowed(i));
  }
  fix_numbers(trace, operands.numbers);
  std::vector<std::int32_t> empty;
  for (std::int32_t cell = 0; cell < std::ssize(cells); ++cell) {
    if (cells[cell].is_done || cells[cell].storage.expired()) continue;
    empty.push_back(cell);
    trace.outputs.push_back(cells[cell].value);
  }
  const std::vector<at::Tensor> results =
      taps.empty() ? runtime::interpret(trace, inputs, {}).value() : replay_under_autograd(trace);
  for (std::size_t i = 0; i < empty.size(); ++i) {
    // An op that may reject values may also give other sizes for them. This error has it run as eager's.
    TORCH_CHECK(!last->may_raise || results[i].sizes() == cells[empty[i]].known->sizes_in(operands.extents),
                "a deferred op gave other sizes for these values");
    fill(empty[i], results[i]);
  }
  has_caught_up = true;
}

void Segment::fill(std::int32_t cell, const at::Tensor& result) {
  const auto storage = cells[cell].storage.lock();
  if (!storage) return;
  c10::Storage filled = result.storage();
  const KnownValue& known = *cells[cell].known;
  // An op may choose another layout than it did, as where oneDNN was switched off since.
  if (!lies_as(result, known, operands.extents) || filled.nbytes() < storage->nbytes() || !filled.resizable()) {
    filled = runtime::allocate_storage(static_cast<std::int64_t>(storage->nbytes()));
    runtime::tensor_in(filled, known.observed_in(operands.extents)).copy_(result);
  }
  // Neither way trips a recorder's wire on the storage.
  if (storage->data() == nullptr) {
    storage->set_data_ptr_noswap(std::move(filled.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks()));
  } else {
    std::memcpy(storage->_mutable_data_ptr_no_checks().get(), filled.data(), storage->nbytes());
  }
}

}  // namespace kiln::follow
