#pragma once

#include <ATen/core/TensorBody.h>
#include <ATen/core/ivalue.h>

#include <utility>
#include <vector>

#include "compiler/trace/op_traits.h"

namespace kiln::trace {

/// Takes back the writes and random draws of a run that turns out not to count.
class UndoLog {
 public:
  /// Call it before each op. It copies the tensors that the op will write.
  void note(const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments);
  void roll_back();

 private:
  void keep(const c10::IValue& argument);

  /// Each written tensor, without its history or version counter, and its earlier values.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
  at::Tensor generator_state_;
};

}  // namespace kiln::trace
