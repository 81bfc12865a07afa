#include "compiler/lower/strips.h"

#include <algorithm>

namespace kiln::lower {
namespace {

LoopSet task_loops(const Draft& draft) {
  LoopSet loops = 0;
  for (std::int32_t level = 0; level < draft.strip_levels; ++level) loops |= loop_bit(draft.kernel.nest[level].loop);
  return loops;
}

}  // namespace

std::optional<Affine> within_task(const Draft& draft, const ir::Node& node, Affine index) {
  const Kernel& kernel = draft.kernel;
  const auto [elements, rest] = split(node.count(), draft.strip.tasks);
  if (rest != 0) return std::nullopt;
  Size stride = elements;

  for (std::int32_t level = draft.strip_levels; level-- > 0;) {
    const LoopId loop = kernel.nest[level].loop;
    const auto counter = std::ranges::find(kernel.body, loop_bit(loop), &Instr::loops);
    index.add({0, {{static_cast<InstrId>(counter - kernel.body.begin()), 1}}}, -stride);
    stride *= kernel.loops[loop].extent;
  }
  const bool stays = (kernel.loops_of(index) & task_loops(draft)) == 0 && generally_at_most(0, kernel.lowest(index)) &&
                     generally_at_most(kernel.highest(index), elements - 1);
  return stays ? std::optional(std::move(index)) : std::nullopt;
}

bool reads_within_task(const Draft& draft, const ir::Graph& graph, std::size_t input) {
  return std::ranges::all_of(draft.kernel.body, [&](const Instr& instr) {
    const bool loads_input = instr.kind == Instr::Kind::Load && instr.number == static_cast<std::int64_t>(input) + 1;
    return !loads_input || within_task(draft, graph[draft.inputs[input]], instr.index);
  });
}

bool picks_by_task(const Draft& draft) {
  return std::ranges::any_of(draft.kernel.body, [&](const Instr& instr) {
    return instr.kind == Instr::Kind::Pick && (draft.kernel.loops_of(instr.index) & task_loops(draft)) != 0;
  });
}

}  // namespace kiln::lower
