#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBody.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/record/draw_log.h"
#include "runtime/record/op_traits.h"

namespace kiln::record {

bool shares_storage(const at::Tensor& tensor, std::span<const at::Tensor> others);

/// Takes back what a run did to tensors that are older than it, and its random draws. A tensor that the run made keeps
/// its values, since the run may have left it in a cache.
class UndoLog {
 public:
  /// `may_seed` is as for `DrawLog`.
  explicit UndoLog(bool may_seed = false) : draws_(may_seed) {}

  /// These two bracket each op. The first copies what the op will change.
  void before_op(const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments);
  void after_op(const OpTraits& traits, c10::ArrayRef<c10::IValue> results);

  /// A tensor over the memory of each change that is still to be undone.
  [[nodiscard]] std::vector<at::Tensor> written() const;
  /// Whether the run allocated the tensor's memory, so that no write to it is undone.
  [[nodiscard]] bool has_allocated(const at::Tensor& tensor) const;
  /// Undoes the changes to memory that one of `tensors` shares.
  void undo_writes_to(std::span<const at::Tensor> tensors);
  /// Keeps no later change to the tensor's memory.
  void disregard(const at::Tensor& tensor);
  /// Lets the changes to this very tensor stand for good.
  void spare(const at::Tensor& tensor);

  void rewind_generators();
  [[nodiscard]] std::int64_t draw_count() const { return draws_.count() + std::ssize(own_generators_); }

  /// Undoes all that is left.
  void roll_back();

 private:
  struct Change {
    /// Weak, since the recorder judges a run by which of its tensors outlive it.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    /// Its memory and layout as they were, without its history or version counter.
    at::Tensor place;
    /// Undefined where the op moves or reshapes the tensor, and writes no element.
    at::Tensor values;
    c10::VariableVersion counter;
    std::int64_t version = 0;
  };
  void keep(const at::Tensor& tensor, bool with_values);

  DrawLog draws_;
  std::vector<Change> changes_;
  /// The generators other than the default one, each with its state before a draw.
  std::vector<std::pair<at::Generator, at::Tensor>> own_generators_;
  /// The storages of the running op's arguments.
  std::vector<const c10::StorageImpl*> given_;
  /// Those that the run allocated. The weak references keep their addresses from being reused.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> allocated_;
};

}  // namespace kiln::record
