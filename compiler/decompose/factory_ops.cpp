#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

Decomposition filled_with(double number) {
  return [number](OpCall& c) { return constant(c.graph(), number, c.result_dtype(), c.result_shape()); };
}

Decomposition filled_from(std::string_view name) {
  return [name](OpCall& c) {
    // Eager rejects a tensor's value that the result's dtype cannot hold.
    support_only(!c.is_tensor(name) || c.tensor(name).dtype() == c.result_dtype());
    return broadcast_to(c.operand(name, c.result_dtype()), c.result_shape());
  };
}

Results arange(OpCall& call) {
  const DType wide = is_float(call.result_dtype()) ? DType::Float64 : DType::Int64;
  Value steps = cast(iota(call.graph(), call.result_shape()), wide);
  if (call.has("step")) steps = steps * call.operand("step", wide);
  return call.has("start") ? steps + call.operand("start", wide) : steps;
}

Results identity_matrix(OpCall& call) {
  return equal(index_along(call.graph(), call.result_shape(), 0), index_along(call.graph(), call.result_shape(), 1));
}

}  // namespace

OpTable factory_ops() {
  OpTable table{
      {"full", filled_from("fill_value")},
      {"full_like", filled_from("fill_value")},
      {"new_full", filled_from("fill_value")},
      {"fill", filled_from("value")},
      {"scalar_tensor", filled_from("s")},
      {"arange", arange},
      {"eye", identity_matrix},
  };
  // What `empty` holds is never read, so zeros serve.
  for (const std::string_view name : {"zero", "zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty",
                                      "empty_strided", "new_empty_strided"}) {
    table.emplace(name, filled_with(0));
  }
  for (const std::string_view name : {"ones", "ones_like", "new_ones"}) table.emplace(name, filled_with(1));
  return table;
}

}  // namespace kiln::decompose
