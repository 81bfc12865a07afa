#pragma once

#include <ATen/core/TensorBody.h>

#include <string>

namespace kiln::tools {

/// Whether both are bools, integers, floats or complex numbers.
bool is_same_kind(at::ScalarType first, at::ScalarType second);

/// The input `name` in another dtype of its kind. Floats are rounded. Throws for a value outside that dtype's range.
at::Tensor convert_input(const at::Tensor& tensor, at::ScalarType dtype, const std::string& name);

}  // namespace kiln::tools
