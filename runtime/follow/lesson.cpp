#include "runtime/follow/lesson.h"

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "runtime/follow/deferred.h"
#include "runtime/follow/foresight.h"
#include "runtime/record/arguments.h"
#include "runtime/record/eligibility.h"
#include "runtime/record/op_traits.h"

namespace kiln::follow {
namespace {

using record::Untraceable;

/// Rough costs in nanoseconds: of an eager op, and of writing one element to memory and reading it again.
constexpr std::int64_t kEagerOp = 1200;
constexpr double kEagerElement = 0.15;
/// A product over packed weights gains more than a fused pointwise op does.
constexpr std::int64_t kGainFromPacking = 3;
/// The backward pass gains about twice what the forward pass does.
constexpr std::int64_t kGainFromBackward = 3;
/// Eager takes a packed sequence step by step, with at least this many ops for each.
constexpr std::int64_t kOpsInATimeStep = 4;

std::int64_t version_now(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

/// A write may go only to a result of the segment, so that a plan has no effect but to fill its cells.
bool is_plain(const record::OpTraits& traits, bool self_is_result) {
  using enum record::OpTraits::Role;
  const auto is_to_own_self = [&](const record::OpTraits::Write& write) {
    return write.argument == 0 && write.declared && self_is_result;
  };
  return (traits.role == Ordinary || traits.role == ShapeOnly) && !traits.random && !traits.changes_metadata &&
         !traits.sizes_depend_on_values && std::ranges::all_of(traits.writes, is_to_own_self) &&
         record::active_mode() == nullptr;
}

}  // namespace

Lesson::Lesson(const c10::OperatorHandle& op, const OpFacts& facts, c10::ArrayRef<c10::IValue> arguments,
               const OpKey& key, const Segment& segment, ir::ValueId value_count, ir::StorageId storage_count)
    : op_(op),
      first_value_(value_count),
      first_storage_(storage_count),
      next_integer_(segment.operands.extents.integers.size()),
      next_stride_(segment.operands.extents.strides.size()) {
  known_->parent = segment.last;
  if (segment.last != nullptr) known_->depth = segment.last->depth + 1;
  known_->key.assign(key.words.begin(), key.words.end());
  known_->hash = key.hash;
  known_->given.assign(key.given.begin(), key.given.end());
  for (const at::Tensor* tensor : key.tensors) {
    const Deferred* deferred = Deferred::of(*tensor);
    const bool is_result = deferred != nullptr && &deferred->segment() == &segment;
    arguments_.emplace_back(*tensor, is_result ? segment.cells[deferred->place.cell].known->storage : -1);
  }
  const record::OpTraits traits = record::traits_of(op, arguments);
  known_->runs_at_once = !is_plain(traits, !arguments_.empty() && arguments[0].isTensor() && arguments_[0].second >= 0);
  if (known_->runs_at_once) return;

  const c10::FunctionSchema& schema = op.schema();
  known_->node.op = c10::toString(schema.operator_name());
  known_->node.grad_enabled = c10::GradMode::is_enabled();
  try {
    const auto* value = key.values.begin();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& formal = schema.arguments()[i];
      known_->node.arguments.push_back(
          {formal.name(),
           record::to_argument(arguments[i], *formal.real_type(), [&](const at::Tensor&) { return *value++; })});
    }
  } catch (const Untraceable&) {
    known_->runs_at_once = true;
    return;
  }
  for (const OpKey::NewOperand& operand : key.new_operands) add_operand(operand);
  known_->first_integer = next_integer_;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if ((facts.size_arguments & bit_of(i)) != 0) open_integers(known_->node.arguments[i].value);
  }
  if (traits.writes.empty()) return;
  known_->observed.writes = {key.values.front()};
  version_before_ = version_now(arguments_.front().first);
}

ir::StorageId Lesson::add_storage(ir::ValueId anchor, std::int64_t bytes) {
  known_->storages.push_back({anchor, bytes});
  return first_storage_ + static_cast<ir::StorageId>(known_->storages.size() - 1);
}

void Lesson::open_integers(ir::Argument& argument) {
  if (auto* items = std::get_if<ir::Argument::List>(&argument.value)) {
    for (ir::Argument& item : *items) open_integers(item);
  } else if (std::holds_alternative<std::int64_t>(argument.value)) {
    argument.value = ir::Expression{ir::Expression::Kind::Symbol, static_cast<std::int64_t>(next_integer_++)};
  }
}

void Lesson::add_value(const at::Tensor& tensor, ir::StorageId storage) {
  const std::size_t rank = tensor.sizes().size();
  known_->values.push_back({.dtype = static_cast<ir::DType>(tensor.scalar_type()),
                            .storage = storage,
                            .rank = rank,
                            .first_size = std::exchange(next_integer_, next_integer_ + rank),
                            .first_stride = std::exchange(next_stride_, next_stride_ + rank + 1)});
}

void Lesson::add_operand(const OpKey::NewOperand& operand) {
  const ir::ValueId value = operand.number.value;
  if (operand.tensor == nullptr) {
    const ir::DType dtype = operand.number.is_real ? ir::DType::Float64 : ir::DType::Int64;
    known_->values.push_back({.dtype = dtype, .storage = add_storage(value, ir::size_of(dtype)), .is_number = true});
    known_->node.arguments[operand.argument].value = {ir::ValueRef{value}};
  } else {
    add_value(*operand.tensor, add_storage(value, 0));
  }
}

ir::ValueId Lesson::add_result(const at::Tensor& result) {
  using enum KnownOp::Result::Kind;
  if (record::unusual_kind(result) != nullptr || result.is_conj() || result.is_neg()) throw Untraceable("");
  auto source = std::ranges::find_if(arguments_, [&](const auto& one) { return one.first.is_same(result); });
  if (source == arguments_.end()) {
    source = std::ranges::find_if(arguments_,
                                  [&](const auto& one) { return allocation_of(one.first) == allocation_of(result); });
  }

  KnownOp::Result how{.argument = static_cast<std::size_t>(source - arguments_.begin()),
                      .layout = {result.sizes().vec(), result.strides().vec(), result.storage_offset()}};
  ir::StorageId storage = 0;
  if (source == arguments_.end()) {
    if ((result.requires_grad() && result.is_leaf()) || result.is_inference() != c10::InferenceMode::is_enabled() ||
        std::ranges::count(new_allocations_, allocation_of(result)) != 0) {
      throw Untraceable("");
    }
    new_allocations_.push_back(allocation_of(result));
    // One result of `embedding_bag` keeps an element that the op only worked in, and that would tie it to one size.
    if (storage_of(result).nbytes() != result.nbytes() && !known_->node.op.starts_with("aten::embedding_bag"))
      how.bytes = static_cast<std::int64_t>(storage_of(result).nbytes());
    storage = add_storage(-1, how.bytes);
  } else {
    // A view of an operand needs nothing computed, and is itself an operand from here on.
    const at::Tensor& base = source->first;
    if (source->second < 0 || result.key_set() != base.key_set() || result.dtype() != base.dtype())
      throw Untraceable("");
    storage = source->second;
    how.kind = result.is_same(base) ? Same : result.is_view() ? View : Alias;
    if (how.kind == View) how.creation = torch::autograd::impl::get_view_autograd_meta(result)->get_creation_meta();
  }
  how.needs_gradient =
      c10::GradMode::is_enabled() && result.grad_fn() && (how.kind != Same || !known_->observed.writes.empty());
  known_->results.push_back(how);
  add_value(result, storage);
  return first_value_ + static_cast<ir::ValueId>(known_->values.size() - 1);
}

void Lesson::observe(c10::ArrayRef<c10::IValue> results, const OpFacts& facts, const OpKey& key,
                     c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op_.schema();
  try {
    for (std::size_t i = 0; i < results.size(); ++i) {
      known_->node.results.push_back(record::to_argument(results[i], *schema.returns()[i].real_type(),
                                                         [&](const at::Tensor& result) { return add_result(result); }));
    }
  } catch (const Untraceable&) {
    known_->runs_at_once = true;
  }
  const bool writes = !known_->observed.writes.empty();
  known_->runs_at_once |= known_->results.empty();
  if (known_->runs_at_once) return;

  choose_foresight(*known_, op_, facts, key, arguments);
  known_->may_raise = may_reject_values(known_->node, known_->values.back().dtype);
  known_->moves_version = writes && version_now(arguments_.front().first) != version_before_;
  if (!writes && new_allocations_.empty()) return;
  const bool has_weights = std::ranges::any_of(arguments_, [](const auto& one) { return is_parameter(one.first); });
  double elements = 0;
  for (const KnownOp::Result& result : known_->results)
    elements += static_cast<double>(ir::element_count(result.layout.sizes));
  const auto batch_sizes = op_.schema().argumentIndexWithName("batch_sizes");
  const std::int64_t ops = batch_sizes ? kOpsInATimeStep * arguments[*batch_sizes].toTensor().numel() : 1;
  known_->saving = (ops * kEagerOp + static_cast<std::int64_t>(kEagerElement * elements)) *
                   (has_weights ? kGainFromPacking : 1) * (key.needs_gradients ? kGainFromBackward : 1);
}

std::unique_ptr<KnownOp> Lesson::finish() && { return std::move(known_); }

}  // namespace kiln::follow
