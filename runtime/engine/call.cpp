#include "runtime/engine/call.h"

#include <c10/core/DefaultDtype.h>

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/record/autocast.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

ir::DType default_dtype() { return static_cast<ir::DType>(c10::get_default_dtype_as_scalartype()); }

bool are_distinct(std::span<const at::Tensor> inputs, std::span<const std::int32_t> positions) {
  for (std::size_t later = 1; later < positions.size(); ++later) {
    const auto is_repeat = [&](std::int32_t earlier) { return inputs[earlier].is_same(inputs[positions[later]]); };
    if (std::ranges::any_of(positions.first(later), is_repeat)) return false;
  }
  return true;
}

}  // namespace

Call::Call(std::span<const at::Tensor> inputs, const std::vector<bool>& training)
    : inputs_(inputs), training_(&training) {
  support::leave_parents_pool();
}

bool Call::has_arguments(const ir::Tree& tree) { return ir::identical(arguments(), tree); }

ir::Signature signature_of(Call& call) {
  ir::Signature signature{call.arguments(), {}, {}, call.training(), default_dtype(), {}, record::autocast_dtype()};
  for (const at::Tensor& input : call.inputs()) signature.inputs.push_back(spec_of(input));
  return signature;
}

bool fits_but_for_shapes(const ir::Signature& signature, Call& call) {
  return has_dtypes(call.inputs(), signature.inputs) && signature.training == call.training() &&
         signature.default_dtype == default_dtype() && signature.autocast == record::autocast_dtype() &&
         call.has_arguments(signature.arguments) && are_distinct(call.inputs(), signature.distinct_inputs);
}

bool fits_but_for_strides(const ir::GuardedTrace& guarded, Call& call) {
  return takes_shapes_of(guarded, call.inputs()) && fits_but_for_shapes(guarded.signature, call);
}

}  // namespace kiln::runtime
