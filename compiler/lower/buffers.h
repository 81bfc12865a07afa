#pragma once

#include "compiler/lower/program.h"

namespace kiln::lower {

/// Drops each copy whose source is the program's own and is never used again, and lets one buffer be both.
void elide_copies(Program& program);

/// Where a storage of the caller's is copied only for a small part to be overwritten and the copy to be handed back,
/// drops the copy and lets the kernels write the storage itself. They keep journals, by which a run can be taken back.
void write_in_place(Program& program, std::span<const ir::StorageId> output_storages);

/// Places the scratch buffers in one arena, where those that are never live together share memory.
void reuse_buffers(Program& program);

}  // namespace kiln::lower
