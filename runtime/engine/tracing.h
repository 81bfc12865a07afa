#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/entry.h"
#include "runtime/engine/store.h"

namespace kiln::record {
class UndoLog;
}

namespace kiln::runtime {

/// One recorded run of a call's source, and what follows from it.
struct Tracing {
  /// It has its recording but no plan yet.
  Entry entry;
  /// What to store in its place: one that serves a range of sizes, this call's among them.
  std::optional<Entry> general;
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
  /// The outputs gave up their history, and need the entry's lazy backward whatever becomes of the entry.
  bool lost_history = false;
  /// The run neither took a tensor nor called an op.
  bool met_no_tensor = false;
};

/// Runs `call.run_original()` under the recorder. `is_replay` tells that the source is a stored trace, which does
/// nothing unseen. `undo`, if given, learns how to take the run back.
Tracing trace_call(Call& call, const Store::Table& table, bool is_replay, record::UndoLog* undo);

/// Whether a call with gradients enabled looks like inference whose caller forgot `no_grad`.
bool looks_like_inference(const Call& call);

/// Makes the entry one that sends its calls to the source.
void refuse(Entry& entry, std::string reason);

}  // namespace kiln::runtime
