#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#include "compiler/ir/trace.h"

namespace c10 {
class OperatorHandle;
}

namespace kiln::record {
class UndoLog;
}

namespace kiln::runtime {

/// One node of a Trace, resolved against LibTorch's dispatcher once so that it can be called often, from any thread.
class AtenCall {
 public:
  /// Throws `FormatError` where the op is unknown or the arguments do not fit its schema. With
  /// `has_parameters`, a tensor may stand for a scalar argument.
  explicit AtenCall(const ir::TraceNode& node, bool has_parameters = false);

  /// Calls the op on the tensors that `read` gives, and hands each tensor of the result to `define`. Returns false
  /// where the result is not the recorded one: a value guard missed, or a list has another length. `undo`, if given, is
  /// told of the call first.
  [[nodiscard]] bool operator()(c10::function_ref<at::Tensor(ir::ValueId)> read,
                                c10::function_ref<void(ir::ValueId, at::Tensor)> define,
                                record::UndoLog* undo = nullptr) const;

 private:
  struct Resolved;
  std::shared_ptr<const Resolved> resolved_;
};

/// Takes a `TraceNode::op`. Throws `FormatError` where this process lacks it.
c10::OperatorHandle find_op(const std::string& op);

/// The node with all of its schema's arguments, in order, as the recorder lists them.
ir::TraceNode with_defaults(const ir::TraceNode& node);

}  // namespace kiln::runtime
