#pragma once

#include <string_view>

#include "compiler/ir/target.h"

namespace kiln::codegen {

/// This CPU, within `KILN_CPU` as it is set now. Throws `kiln::Error` where that names no instruction set.
ir::Target host_target();

/// One of `KILN_CPU`'s instruction sets, whether or not this CPU has it.
ir::Target target_named(ir::Family family, std::string_view name);

}  // namespace kiln::codegen
