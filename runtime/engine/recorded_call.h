#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/entry.h"

namespace kiln::record {
class UndoLog;
}

namespace kiln::runtime {

/// One recorded run of a call's source, and what follows from it.
struct RecordedCall {
  /// It has its recording but no plan yet.
  Entry entry;
  /// What to store in its place: one that serves a range of sizes, or a refusal that holds no tensor.
  std::optional<Entry> replacement;
  std::vector<at::Tensor> outputs;
  /// An input, by its position, or else a capture; and what the run left in it.
  struct Written {
    std::optional<std::size_t> input;
    at::Tensor tensor;
    at::Tensor values;
  };
  std::vector<Written> written;
  /// The entry is a refusal that the next call may not meet.
  bool may_settle = false;
  /// Set where the outputs gave up their history, and so need another whatever becomes of the entry.
  std::shared_ptr<Gradients> lost_history;
  bool is_random = false;
  /// It ran the original, and not just to check a declared trace.
  bool is_new_trace = false;
  /// The run neither took a tensor nor called an op.
  bool met_no_tensor = false;
  /// Where the run was followed as well.
  follow::FollowedRun followed;
  /// As in `HostFindings`.
  std::string effect;
};

/// Runs `call.run_original()` under the recorder. `undo`, if given, learns how to take the run back.
RecordedCall record_call(Call& call, const Weights& weights, record::UndoLog* undo);

/// Whether a call with gradients enabled looks like inference whose caller forgot `no_grad`.
bool looks_like_inference(const Call& call);

}  // namespace kiln::runtime
