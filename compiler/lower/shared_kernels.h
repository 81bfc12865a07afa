#pragma once

#include "compiler/lower/program.h"

namespace kiln::lower {

/// Where many kernels differ only in some constants, as the steps of a model's own loop do, makes those constants
/// parameters. The kernels are then equal, and are compiled once.
void share_kernels(Program& program);

}  // namespace kiln::lower
