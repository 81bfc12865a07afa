#pragma once

#include <algorithm>

#include "compiler/ir/overloaded.h"
#include "compiler/lower/program.h"

namespace kiln::lower {

/// Calls `visit(BufferId&)` for each buffer that a step reads or writes.
template <typename Visit>
void for_each_buffer(Step& any, const Visit& visit) {
  const ir::Overloaded in_part{
      [&](KernelCall& call) {
        for (auto& argument : call.arguments) visit(argument.buffer);
      },
      [&](Fill& fill) { visit(fill.buffer); },
      [&](Copy& copy) {
        visit(copy.to);
        visit(copy.from);
      },
  };
  const auto in_step = [&](ComputeStep& step) {
    if (step.condition >= 0) visit(step.condition);
    if (step.needed_tasks >= 0) visit(step.needed_tasks);
    for (auto& part : step.parts) std::visit(in_part, part);
  };
  std::visit(ir::Overloaded{
                 in_step,
                 [&](LoopStep& loop) { std::ranges::for_each(loop.body, in_step); },
                 [&](AtenStep& step) {
                   for (auto& operand : step.operands) visit(operand.second);
                   for (auto& result : step.results) visit(result.second);
                 },
                 [&](GuardStep& step) { visit(step.condition); },
                 [](HandoverStep&) {},
             },
             any);
}

/// By buffer: the last step that uses it, or the number of steps where it outlasts them.
std::vector<std::size_t> find_last_uses(Program& program);

double cycles_to_copy(Size bytes);
ComputeStep copy_step(const Program& program, BufferId to, BufferId from);
/// Null unless the step is one copy.
const Copy* only_copy(const Step& any);

/// Puts on the tape what the backward pass reads of the forward pass, and a copy of each storage of the caller's that
/// may change in between. Returns whether the program has a backward pass.
bool save_for_backward(Program& program);

/// Drops each copy whose source is the program's own and is never used again, and lets one buffer be both.
void elide_copies(Program& program);

/// Places the scratch buffers in one arena, where those that are never live together share memory.
void reuse_buffers(Program& program);

}  // namespace kiln::lower
