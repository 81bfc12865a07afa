#pragma once

#include "compiler/lower/program.h"

namespace kiln::lower {

/// Drops each copy whose source is the program's own and is never used again, and lets one buffer be both.
void elide_copies(Program& program);

/// Places the scratch buffers in one arena, where those that are never live together share memory.
void reuse_buffers(Program& program);

}  // namespace kiln::lower
