#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "runtime/plan/arena_pool.h"
#include "runtime/plan/aten_step.h"
#include "runtime/plan/journals.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/region.h"

namespace kiln::runtime {

/// Where a call finds one of the caller's storages: by a tensor that lies in it.
struct Anchor {
  bool is_input = false;
  /// Among the inputs or the captures.
  std::size_t position = 0;
  /// From the storage's start to the tensor's data.
  std::int64_t byte_offset = 0;
};

/// By storage. Those that the trace allocates have none that means anything.
std::vector<Anchor> find_anchors(const ir::Recording& recording);

struct Tape {
  std::optional<ArenaPool::Lease> memory;
  /// As in `Frame`, for what ATen steps have made.
  c10::SmallVector<c10::Storage, 4> owners;
  bool is_filled = false;
};

struct CallArguments {
  std::span<const at::Tensor> inputs;
  std::span<const at::Tensor> captures;
  int threads = 0;
  c10::function_ref<void()> between_steps = nullptr;
  Tape* tape = nullptr;
  bool is_backward = false;

  [[nodiscard]] const at::Tensor& tensor(const Anchor& anchor) const {
    return (anchor.is_input ? inputs : captures)[anchor.position];
  }
};

/// Empty for a storage of the caller's that was written in place, and for one of the other pass.
using Outputs = c10::SmallVector<c10::Storage, 4>;

/// What the executables of one program share, whatever their sizes.
struct Blueprint {
  /// `code` is beside the program's kernels.
  Blueprint(const lower::Program& program, std::vector<codegen::MachineCode> code, const ir::Trace& trace);

  std::vector<codegen::MachineCode> code;
  /// Of the compute steps in their order, those in loops included.
  std::vector<std::string> labels;
};

/// A program, ready to run. A run that does not reach its end has written nothing but its own buffers.
class Executable {
 public:
  /// The program's sizes are constants. With `resident`, the outputs are meant to be kept.
  Executable(lower::Program program, std::shared_ptr<const Blueprint> blueprint, const SizedRecording& recording,
             const std::vector<Anchor>& anchors, bool resident);

  /// Ends by giving its outputs to `finish`, which may throw, or else sets `result`'s status and node. `folds` holds
  /// the memory of the `Folded` buffers.
  void run(const CallArguments& call, std::span<char* const> folds, ArenaPool& arenas, PlanResult& result,
           c10::function_ref<void(Outputs&)> finish) const;

  /// All the memory of a run, for a program without ATen steps.
  struct Workspace {
    c10::Storage arena;
    Frame frame;
    Outputs outputs;
  };
  [[nodiscard]] Workspace make_workspace(const CallArguments& call, std::span<char* const> folds) const;
  /// For the call that the workspace was made for. Returns whether the run reached its end.
  [[nodiscard]] bool run_in(Workspace& workspace, const CallArguments& call) const;

  [[nodiscard]] bool has_aten_steps() const;
  [[nodiscard]] std::int64_t tape_bytes() const { return tape_bytes_; }

 private:
  struct LabelledAtenStep {
    AtenStepRunner runner;
    StepInfo info;
  };
  /// A loop that is too long to be run without a chance to interrupt it.
  struct LongLoop {
    Region region;
    std::int64_t turns = 0;
    std::int64_t turns_at_a_time = 1;
  };
  struct Binding {
    lower::Buffer buffer;
    Anchor anchor;
    /// Among the frame's owners, for a buffer that the call allocates.
    std::int32_t slot = -1;
    /// The backward pass uses it, where there is one.
    bool is_for_backward = false;
  };

  /// Gives the frame its sizes, and returns those of its arena.
  std::int64_t lay_out(const CallArguments& call, Frame& frame) const;
  void bind(const CallArguments& call, std::span<char* const> folds, char* arena, Frame& frame) const;
  /// Calls `finish` if it reaches the end. Otherwise, or if that throws, it takes its writes back.
  void run_steps(const CallArguments& call, Frame& frame, PlanResult& result, c10::function_ref<void()> finish) const;

  std::shared_ptr<const Blueprint> blueprint_;
  std::vector<Binding> bindings_;
  std::vector<std::variant<Region, LongLoop, LabelledAtenStep, lower::GuardStep>> steps_;
  Journals journals_;
  /// The buffers of kind `Written`.
  std::vector<lower::BufferId> written_;
  std::vector<std::int32_t> output_slots_;
  std::int32_t slot_count_ = 0;
  std::int64_t arena_bytes_;
  std::int64_t local_bytes_;
  std::int64_t tape_bytes_;
  /// Among `steps_`: the first of the backward pass, and the first before which the run can no longer be stopped.
  std::size_t first_backward_step_ = SIZE_MAX;
  std::size_t first_final_step_ = SIZE_MAX;
  std::size_t forward_outputs_ = SIZE_MAX;
  bool resident_;
};

}  // namespace kiln::runtime
