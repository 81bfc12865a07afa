#pragma once

#include "compiler/lower/program.h"

// A program computes the new contents of a caller's storage in a buffer of its own. These spare it that buffer.
namespace kiln::lower {

/// Where a storage of the caller's is copied only for a small part to be overwritten and the copy to be handed back,
/// drops the copy and lets the kernels write the storage itself. They keep journals, by which a run can be taken back.
void write_in_place(Program& program, std::span<const ir::StorageId> output_storages);

/// Lets a kernel store straight into the storage that it updates element by element, as an optimizer's do, where
/// nothing after it can stop the run or needs the old contents.
void overwrite_at_the_end(Program& program, std::span<const ir::StorageId> output_storages);

}  // namespace kiln::lower
