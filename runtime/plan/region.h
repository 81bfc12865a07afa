#pragma once

#include <span>
#include <vector>

#include "compiler/codegen/jit.h"
#include "compiler/lower/program.h"
#include "runtime/plan/frame.h"
#include "runtime/plan/profile.h"

namespace kiln::runtime {

/// Compute steps that follow one another. Threads enter them once and meet at barriers, rather than fork and join for
/// each; and a region that is too short to repay waking them runs on the caller's thread alone.
class Region {
 public:
  void add(lower::ComputeStep step, StepInfo info);

  /// `code` is by `KernelCall::kernel`. `threads` is as in `Options`.
  void run(const Frame& frame, std::span<const codegen::MachineCode> code, int threads) const;

 private:
  struct Step {
    lower::ComputeStep work;
    StepInfo info;
    bool is_shared = false;
    bool runs_backwards = false;
  };

  std::vector<Step> steps_;
  bool has_conditions_ = false;
  double shared_cycles_ = 0;
};

}  // namespace kiln::runtime
