#pragma once

#include <limits>
#include <span>
#include <vector>

#include "compiler/codegen/jit.h"
#include "compiler/lower/program.h"
#include "runtime/plan/frame.h"
#include "runtime/plan/profile.h"

namespace kiln::runtime {

/// The turns from `begin` up to `end`, as far as a loop has them.
struct Turns {
  std::int64_t begin = 0;
  std::int64_t end = std::numeric_limits<std::int64_t>::max();
};

/// Compute steps that follow one another. Threads enter them once and meet at barriers, rather than fork and join for
/// each; and a region that is too short to repay waking them runs on the caller's thread alone.
class Region {
 public:
  void add(lower::ComputeStep step, StepInfo info);
  /// `infos` stand beside the loop's steps.
  void add(lower::LoopStep loop, std::vector<StepInfo> infos);

  /// `code` is by `KernelCall::kernel`. `threads` is as in `Options`. A region that is one loop can be run some
  /// `turns` at a time.
  void run(const Frame& frame, std::span<const codegen::MachineCode> code, int threads, Turns turns = {}) const;

 private:
  struct Step {
    lower::ComputeStep work;
    StepInfo info;
    bool is_shared = false;
    bool runs_backwards = false;
    /// For the last step of a loop: how many steps and turns that has.
    std::size_t loop_steps = 0;
    std::int64_t loop_turns = 0;

    /// A strip in a loop follows itself, and so goes to and fro.
    [[nodiscard]] bool runs_backwards_in(std::int64_t turn) const {
      return runs_backwards != (work.is_strip && turn % 2 != 0);
    }
  };
  /// Outside a loop, the turn is 0.
  struct Position {
    std::size_t step = 0;
    std::int64_t turn = 0;
  };

  [[nodiscard]] Position after(Position position, std::int64_t end_turn) const;
  void run_together(const Frame& frame, std::span<const codegen::MachineCode> code, int team, Turns turns) const;

  std::vector<Step> steps_;
  bool has_conditions_ = false;
  double shared_cycles_ = 0;
};

}  // namespace kiln::runtime
