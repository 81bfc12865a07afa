#pragma once

#include <memory>

#include "runtime/follow/op_key.h"

namespace kiln::follow {

/// Makes a `KnownOp` of an op that a segment meets for the first time, by watching it run.
class Lesson {
 public:
  /// The op has yet to run. The counts are the segment's so far.
  Lesson(const c10::OperatorHandle& op, const OpFacts& facts, c10::ArrayRef<c10::IValue> arguments, const OpKey& key,
         const Segment& segment, ir::ValueId value_count, ir::StorageId storage_count);

  /// Where this is false already, the op needs no watching.
  [[nodiscard]] bool may_defer() const { return !known_->runs_at_once; }
  /// `key` and `arguments` are as the constructor's were.
  void observe(c10::ArrayRef<c10::IValue> results, const OpFacts& facts, const OpKey& key,
               c10::ArrayRef<c10::IValue> arguments);
  [[nodiscard]] std::unique_ptr<KnownOp> finish() &&;

 private:
  void add_operand(const OpKey::NewOperand& operand);
  ir::ValueId add_result(const at::Tensor& result);
  void add_value(const at::Tensor& tensor, ir::StorageId storage);
  void open_integers(ir::Argument& argument);
  ir::StorageId add_storage(ir::ValueId anchor, std::int64_t bytes);

  c10::OperatorHandle op_;
  std::unique_ptr<KnownOp> known_ = std::make_unique<KnownOp>();
  ir::ValueId first_value_;
  ir::StorageId first_storage_;
  /// The next positions among the extents.
  std::size_t next_integer_;
  std::size_t next_stride_;
  /// The tensor arguments, with the segment's storage for each that is a result of the segment, and otherwise -1.
  std::vector<std::pair<at::Tensor, ir::StorageId>> arguments_;
  std::vector<const c10::StorageImpl*> new_allocations_;
  std::int64_t version_before_ = 0;
};

}  // namespace kiln::follow
