#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/ir/symbols.h"
#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace kiln::lower {

using BufferId = std::int32_t;

struct Buffer {
  enum class Kind : std::uint8_t {
    Source,   ///< The caller's storage `place`. Only read.
    Written,  ///< The same, which kernels write: with journals, or past the point of no return.
    Folded,   ///< The result of fold `place`. Only read.
    Scratch,  ///< At byte `place` of the arena.
    Saved,    ///< At byte `place` of the tape, which the forward pass fills and the backward pass only reads.
    Local,    ///< At byte `place` of the running thread's own part of the arena. It holds one task of a strip.
    Output,   ///< Allocated on every call, to be handed to the caller.
    Aten,     ///< Allocated by an ATen step.
  };
  Kind kind = Kind::Scratch;
  Size bytes;
  std::int64_t place = 0;
};

struct KernelCall {
  struct Argument {
    BufferId buffer = 0;
    Size byte_offset;
    /// How far it moves with each turn of a loop.
    Size bytes_per_turn;
  };
  std::int32_t kernel = 0;
  Size tasks = 1;
  std::vector<Argument> arguments;
  /// The kernel's `variable_sizes`.
  ir::Sizes sizes;
  /// The bits of its `Parameter` instructions.
  std::vector<std::int64_t> numbers;
  /// Its last two arguments are then its `Journal`'s, and last until the program ends.
  bool keeps_journal = false;
};

/// Writes one value to runs of elements. `layout` has three dimensions, and the last has stride 1.
struct Fill {
  BufferId buffer = 0;
  ir::Placement layout;
  ir::DType dtype = ir::DType::Float32;
  ir::Number value;
};

struct Copy {
  BufferId to = 0;
  BufferId from = 0;
  Size bytes;
};

/// Work that threads can share. Its parts write disjoint memory, and outside a strip none reads what another writes.
struct ComputeStep {
  std::vector<std::variant<KernelCall, Fill, Copy>> parts;
  /// At the typical sizes. At others it is taken to go with `work`.
  double cycles = 0;
  Size work = 1;
  /// The parts are kernels with the same tasks, and each task runs through them in turn.
  bool is_strip = false;
  /// A buffer of one bool, without which the step is skipped; or -1.
  BufferId condition = -1;
  /// For a strip in a loop: a buffer that says for each turn how many of the first tasks are needed; or -1.
  BufferId needed_tasks = -1;
  /// For profiles: the floating-point operations of its contractions, and the trace's nodes that it computes.
  Size flops;
  std::vector<std::int32_t> origins;
};

/// Steps that are run several times over. Their cycles and flops are those of one turn.
struct LoopStep {
  Size turns;
  std::vector<ComputeStep> body;
};

struct AtenStep {
  std::int32_t node = 0;
  std::vector<std::pair<ir::StorageId, BufferId>> operands;
  /// The storages that it allocates and that something uses.
  std::vector<std::pair<ir::StorageId, BufferId>> results;
  /// Earlier ATen steps' buffers that are dead by the time that this one begins.
  std::vector<BufferId> released;
  bool writes_operands = false;
};

struct GuardStep {
  ir::Guard guard;
  BufferId condition = 0;
};

struct HandoverStep {
  ir::Handover handover;
  /// So many of the program's outputs are those of the forward pass.
  std::size_t outputs = 0;
};

using Step = std::variant<ComputeStep, LoopStep, AtenStep, GuardStep, HandoverStep>;

/// A graph as a flat list of steps over buffers.
struct Program {
  std::vector<Kernel> kernels;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  /// Beside the operands of the graph's `Handover` and then its outputs. Each is a different buffer, of kind `Output`,
  /// `Aten` or `Written`.
  std::vector<BufferId> outputs;
  std::int64_t arena_bytes = 0;
  /// What each thread needs beside that.
  std::int64_t local_bytes = 0;
  std::int64_t tape_bytes = 0;
  /// So many of the last steps overwrite the caller's memory for good, so a run that has begun them must end them.
  std::size_t final_steps = 0;
};

/// Calls `visit(ComputeStep&)` for each, those in loops included.
template <typename MaybeConstProgram, typename Visit>
void for_each_compute_step(MaybeConstProgram& program, const Visit& visit) {
  for (auto& any : program.steps) {
    if (auto* step = std::get_if<ComputeStep>(&any)) visit(*step);
    if (auto* loop = std::get_if<LoopStep>(&any)) {
      for (auto& step : loop->body) visit(step);
    }
  }
}

template <typename Visit>
void for_each_kernel_call(Program& program, const Visit& visit) {
  for_each_compute_step(program, [&](ComputeStep& step) {
    for (auto& part : step.parts) {
      if (auto* call = std::get_if<KernelCall>(&part)) visit(*call);
    }
  });
}

/// `output_storages` says, beside the program's outputs, which storage each is the last contents of.
Program lower(const ir::Graph& graph, const ir::Target& target, std::span<const ir::StorageId> output_storages = {});

/// The program with constants for its formulas, and with its buffers placed for those.
Program specialize(Program program, ir::SizeValues& sizes);

std::string to_text(const Program& program);

}  // namespace kiln::lower
