#include "runtime/engine/call.h"

#include "compiler/ir/identical.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

Call::Call(std::span<const at::Tensor> inputs, const std::vector<bool>& training)
    : inputs_(inputs), training_(&training) {
  support::leave_parents_pool();
}

bool Call::has_arguments(const ir::Tree& tree) { return ir::identical(arguments(), tree); }

}  // namespace kiln::runtime
