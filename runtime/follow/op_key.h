#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

#include "runtime/follow/op_facts.h"
#include "runtime/follow/segment.h"

namespace kiln::follow {

/// Calls `visit(tensor)` for each tensor in an argument or result, but for those that wrap a number.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) visit(tensor);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

constexpr std::uint64_t hash_with(std::uint64_t hash, std::uint64_t word) {
  return ((hash << 5 | hash >> 59) ^ word) * 0x517cc1b727220a95;
}

/// One call of an op as the next in a segment. Calls with equal words differ only in their sizes: they take the same
/// path through ATen, and lay their results out in the same order.
class OpKey {
 public:
  /// An operand that the segment does not have yet. It has a tensor or else a number.
  struct NewOperand {
    const at::Tensor* tensor = nullptr;
    Operands::Number number;
    std::size_t argument = 0;
    torch::autograd::Edge history;
  };

  /// `value_count` is the segment's so far. The key points into `arguments`.
  OpKey(const c10::OperatorHandle& op, const OpFacts& facts, c10::ArrayRef<c10::IValue> arguments,
        const Segment& segment, ir::ValueId value_count);

  /// Tells the call from others that have its words so far.
  void refine(c10::IntArrayRef more);

  /// False where no segment can hold the call, and the rest means nothing.
  bool is_complete = true;
  bool needs_gradients = false;
  /// The greatest `topological_nr` among the histories of its tensors.
  std::uint64_t depth = 0;
  /// The first is the operator's.
  c10::SmallVector<std::int64_t, 48> words;
  std::uint64_t hash = 0;
  /// What the words leave out: each tensor's sizes and strides, and the `integers`.
  c10::SmallVector<std::int64_t, 32> given;
  /// The arguments that may be sizes.
  c10::SmallVector<std::int64_t, 8> integers;
  /// The tensor arguments in order, and the value that each is.
  c10::SmallVector<const at::Tensor*, 8> tensors;
  c10::SmallVector<ir::ValueId, 8> values;
  /// They take the next values, in this order.
  c10::SmallVector<NewOperand, 6> new_operands;

 private:
  enum class Tag : std::int8_t { None, Flag, Integer, Real, Text, List, Value, Operand, AnyInteger, AnyReal, AnySize };

  void add(Tag tag, std::int64_t word = 0) {
    words.push_back(static_cast<std::int64_t>(tag));
    words.push_back(word);
  }
  void add_argument(const c10::IValue& argument);
  void add_tensor(const at::Tensor& tensor);
  void add_result(const at::Tensor& tensor, const Deferred& deferred);
  void add_known(const at::Tensor& tensor, ir::ValueId value);
  void add_layout(const at::Tensor& tensor);
  void add_scalar(const c10::Scalar& scalar, bool may_vary);
  [[nodiscard]] bool takes_any(const c10::Scalar& scalar) const;

  const OpFacts* facts_;
  const Segment* segment_;
  ir::ValueId value_count_;
  std::size_t argument_ = 0;
  /// Of the first argument, where that is a tensor.
  c10::ScalarType self_dtype_ = c10::ScalarType::Undefined;
};

}  // namespace kiln::follow
