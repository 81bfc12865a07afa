#pragma once

#include <map>
#include <vector>

#include "compiler/lower/program.h"
#include "runtime/plan/aten_call.h"
#include "runtime/plan/frame.h"
#include "runtime/plan/sized_recording.h"

namespace kiln::runtime {

/// Runs one node of a trace through ATen, on tensors laid over the frame's buffers as eager's were.
class AtenStepRunner {
 public:
  /// `slots` gives, by buffer, its place among the frame's owners.
  AtenStepRunner(const lower::AtenStep& step, const SizedRecording& recording, const std::vector<std::int32_t>& slots);

  /// False where the results are not the recorded ones in size, dtype or, for a value guard, value.
  [[nodiscard]] bool run(Frame& frame) const;
  [[nodiscard]] std::int32_t node() const { return node_; }

 private:
  struct Region {
    /// -1 for a result that nothing uses.
    lower::BufferId buffer = -1;
    std::int32_t slot = -1;
    std::int64_t bytes = 0;
    bool is_operand = false;
  };
  struct Placed {
    ir::ObservedValue value;
    std::size_t region = 0;
  };

  std::int32_t node_;
  AtenCall call_;
  std::vector<Region> regions_;
  std::map<ir::ValueId, Placed> values_;
  std::vector<std::int32_t> released_slots_;
};

}  // namespace kiln::runtime
