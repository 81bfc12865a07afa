#include "runtime/call.h"

#include "compiler/trace/fork_safety.h"
#include "compiler/trace/identical.h"

namespace kiln::runtime {

Call::Call(std::span<const at::Tensor> inputs, const std::vector<bool>& training)
    : inputs_(inputs), training_(&training) {
  trace::leave_parents_pool();
}

bool Call::has_arguments(const ir::Tree& tree) { return trace::identical(arguments(), tree); }

}  // namespace kiln::runtime
