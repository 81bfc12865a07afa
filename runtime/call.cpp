#include "runtime/call.h"

#include "compiler/trace/identical.h"

namespace kiln::runtime {

bool Call::has_arguments(const ir::Tree& tree) { return trace::identical(arguments(), tree); }

}  // namespace kiln::runtime
