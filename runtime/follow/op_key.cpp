#include "runtime/follow/op_key.h"

#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "runtime/follow/deferred.h"
#include "runtime/record/arguments.h"
#include "runtime/record/eligibility.h"

namespace kiln::follow {
namespace {

/// A digest of what ATen's choice of a path or a memory order can depend on: which sizes are 0 or 1, the order of the
/// strides, and which dimensions lie end to end.
std::int64_t kind_of_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  std::uint64_t kind = sizes.size();
  const auto add_digit = [&](std::int64_t value) { kind = kind * 3 + std::min<std::int64_t>(value, 2); };
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    add_digit(sizes[d]);
    add_digit(strides[d]);
    for (std::size_t other = 0; other < d; ++other) {
      add_digit(strides[other] == strides[d] ? 0 : strides[other] < strides[d] ? 1 : 2);
      add_digit(strides[other] == strides[d] * sizes[d] ? 0 : strides[d] == strides[other] * sizes[other] ? 1 : 2);
    }
  }
  return static_cast<std::int64_t>(kind);
}

bool is_whole_parameter(const at::Tensor& tensor) {
  return is_parameter(tensor) && (!tensor.is_view() || tensor.numel() == tensor._base().numel());
}

}  // namespace

OpKey::OpKey(const c10::OperatorHandle& op, const OpFacts& facts, c10::ArrayRef<c10::IValue> arguments,
             const Segment& segment, ir::ValueId value_count)
    : facts_(&facts), segment_(&segment), value_count_(value_count) {
  const auto modes = c10::impl::tls_local_dispatch_key_set();
  words = {
      reinterpret_cast<std::intptr_t>(&op.schema()), static_cast<std::int64_t>(modes.included_.raw_repr()),
      static_cast<std::int64_t>(modes.excluded_.raw_repr()),
      2 * static_cast<std::int64_t>(c10::get_default_dtype_as_scalartype()) + (c10::GradMode::is_enabled() ? 1 : 0)};
  for (; argument_ < arguments.size() && is_complete; ++argument_) add_argument(arguments[argument_]);
  // A write to a view would give its base a history too.
  if (needs_gradients && is_complete)
    is_complete = !runtime::is_autograd_observed() && (facts.writes == 0 || !tensors.front()->is_view());
  for (const std::int64_t word : words) hash = hash_with(hash, word);
}

void OpKey::refine(c10::IntArrayRef more) {
  words.append(more.begin(), more.end());
  words.push_back(std::ssize(more));
  hash = 0;
  for (const std::int64_t word : words) hash = hash_with(hash, word);
}

void OpKey::add_argument(const c10::IValue& argument) {
  if (argument.isTensor()) {
    add_tensor(argument.toTensor());
  } else if (argument.isNone()) {
    add(Tag::None);
  } else if (argument.isInt() && (facts_->size_arguments & bit_of(argument_)) != 0) {
    add(Tag::AnySize);
    given.push_back(integers.emplace_back(argument.toInt()));
  } else if (argument.isInt() || argument.isDouble() || argument.isBool()) {
    add_scalar(argument.toScalar(), (facts_->scalar_arguments & bit_of(argument_)) != 0);
  } else if (argument.isList()) {
    add(Tag::List, std::ssize(argument.toListRef()));
    for (const c10::IValue& item : argument.toListRef()) {
      if (is_complete) add_argument(item);
    }
  } else if (argument.isString()) {
    add(Tag::Text, std::ssize(argument.toStringRef()));
    words.append(argument.toStringRef().begin(), argument.toStringRef().end());
  } else {
    is_complete = argument.isDevice() && argument.toDevice().is_cpu();
    add(Tag::Text, -1);
  }
}

void OpKey::add_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return add(Tag::None);
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    const c10::ScalarType dtype = tensor.scalar_type();
    is_complete = dtype == c10::kDouble || dtype == c10::kLong || dtype == c10::kBool;
    if (is_complete) add_scalar(record::wrapped_number(tensor), /*may_vary=*/true);
    return;
  }
  if (argument_ == 0) self_dtype_ = tensor.scalar_type();
  tensors.push_back(&tensor);
  const bool needs_gradient = c10::GradMode::is_enabled() && tensor.requires_grad();
  if (needs_gradient) words.push_back(-1);
  needs_gradients |= needs_gradient;
  if (const Deferred* deferred = Deferred::of(tensor); deferred != nullptr && &deferred->segment() == segment_)
    return add_result(tensor, *deferred);

  is_complete = record::unusual_external_kind(tensor) == nullptr;
  if (!is_complete) return;
  torch::autograd::Edge history =
      needs_gradient ? torch::autograd::impl::gradient_edge(tensor) : torch::autograd::Edge();
  // A view that was made under `no_grad` needs a gradient and has nowhere to send it.
  is_complete = history.is_valid() == needs_gradient;
  if (history.is_valid()) depth = std::max(depth, history.function->topological_nr());
  for (const Operands::Tensor& known : segment_->operands.tensors) {
    if (known.tensor.is_same(tensor) && known.storage.is_alias_of(storage_of(tensor)) && known.history == history)
      return add_known(tensor, known.value);
  }
  for (const NewOperand& known : new_operands) {
    if (known.tensor != nullptr && known.tensor->is_same(tensor)) return add_known(tensor, known.number.value);
  }
  new_operands.push_back({&tensor, {values.emplace_back(value_count_++)}, argument_, std::move(history)});
  add(Tag::Operand, static_cast<std::int64_t>(tensor.scalar_type()));
  words.push_back(static_cast<std::int64_t>(tensor.key_set().raw_repr()));
  const std::size_t first_given = given.size();
  add_layout(tensor);
  // Layers of different widths share no plan, so their sizes must not look like one that varies.
  if (is_whole_parameter(tensor)) words.append(given.begin() + first_given, given.end());
}

void OpKey::add_result(const at::Tensor& tensor, const Deferred& deferred) {
  is_complete = segment_->knows_history_of(deferred);
  if (deferred.tap >= 0 && !segment_->taps.empty()) depth = std::max(depth, segment_->taps[deferred.tap].node->depth());
  if (tensor.requires_grad()) {
    // `backward()` begins with `ones_like`, and needs the history whole.
    is_complete = is_complete && !facts_->makes_seed;
    if (facts_->writes != 0 && argument_ == 0) is_complete = is_complete && c10::GradMode::is_enabled();
  }
  given.push_back(tensor.storage_offset());
  add_known(tensor, deferred.place.value);
}

void OpKey::add_known(const at::Tensor& tensor, ir::ValueId value) {
  add(Tag::Value, values.emplace_back(value));
  add_layout(tensor);
}

void OpKey::add_layout(const at::Tensor& tensor) {
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  words.push_back(kind_of_layout(sizes, strides));
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    given.push_back(sizes[d]);
    given.push_back(strides[d]);
  }
}

/// Whether the op does the same with every scalar like this one, and raises an error for none or for all.
bool OpKey::takes_any(const c10::Scalar& scalar) const {
  if (facts_->scalars == OpFacts::Scalars::None || scalar.isBoolean()) return false;
  if (scalar.isFloatingPoint() && !(std::abs(scalar.toDouble()) <= FLT_MAX)) return false;
  if (self_dtype_ == c10::kFloat || self_dtype_ == c10::kDouble) return true;
  return facts_->scalars == OpFacts::Scalars::OnFloatsAndIntegers &&
         (scalar.isFloatingPoint() ? c10::isIntegralType(self_dtype_, /*includeBool=*/true)
                                   : self_dtype_ == c10::kLong);
}

void OpKey::add_scalar(const c10::Scalar& scalar, bool may_vary) {
  const bool is_real = scalar.isFloatingPoint();
  const std::int64_t bits = is_real ? std::bit_cast<std::int64_t>(scalar.toDouble()) : scalar.toLong();
  if (may_vary && takes_any(scalar)) {
    new_operands.push_back({nullptr, {value_count_++, bits, is_real}, argument_});
    add(is_real ? Tag::AnyReal : Tag::AnyInteger);
  } else {
    add(is_real ? Tag::Real : scalar.isBoolean() ? Tag::Flag : Tag::Integer, bits);
  }
}

}  // namespace kiln::follow
