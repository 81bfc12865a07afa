#pragma once

#include <vector>

#include "compiler/ir/target.h"
#include "compiler/lower/kernel.h"

namespace kiln::lower {

/// Fewer tasks than this share out unevenly, so a nest is opened up until it has this many or can give no more.
constexpr std::int64_t kEnoughTasks = 64;

/// Whether the index of a `Pick` becomes a constant once a few loops of the nest are written out.
bool can_write_out(const Kernel& kernel, InstrId pick);

/// Chooses the loops to vectorise, their order and the tasks. Works for any kernel whose picks can be written out.
void schedule_loops(Kernel& kernel, const ir::Target& target);

/// Schedules the contraction `reduce` as register tiles, with the rest of the kernel as their epilogue. Returns false,
/// and changes nothing, where the kernel's indices do not allow that.
bool schedule_tiles(Kernel& kernel, InstrId reduce, const ir::Target& target);

/// Cuts a scheduled kernel's long sums of floats into blocks, so that their error does not grow with their length.
void block_long_sums(Kernel& kernel);

/// How many times each instruction of a scheduled kernel is computed, counting every lane.
std::vector<double> count_evaluations(const Kernel& kernel);

/// Roughly how many cycles a scheduled kernel takes on one thread.
double estimate_cycles(const Kernel& kernel, const ir::Target& target);

}  // namespace kiln::lower
