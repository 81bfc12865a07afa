#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <optional>

#include "compiler/ir/trace.h"

namespace kiln::record {

/// A boxed value of the schema type `type` (an argument's `real_type`) as a Trace holds it, with `name` numbering its
/// tensors. Throws `Untraceable` for one that a Trace cannot hold.
ir::Argument to_argument(const c10::IValue& value, const c10::Type& type,
                         c10::function_ref<ir::ValueId(const at::Tensor&)> name);

/// Whether the argument's type is `Scalar` or `Scalar?`.
bool takes_scalar(const c10::Argument& formal);

/// The number in a tensor that Python or ATen wrapped around one.
c10::Scalar wrapped_number(const at::Tensor& tensor);

/// The way back, with `read` giving the tensors. Nothing where `argument` is not of the type.
std::optional<c10::IValue> to_boxed(const ir::Argument& argument, const c10::Type& type,
                                    c10::function_ref<at::Tensor(ir::ValueId)> read);

}  // namespace kiln::record
