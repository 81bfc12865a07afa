#pragma once

#include <ATen/core/TensorBody.h>

#include <string_view>

#include "serialize/io/atomic_file.h"

/// NumPy's .npy format.
namespace kiln::tools {

/// Reads versions 1 to 3, in either byte order. Throws `FormatError` for anything but an array of plain numbers.
at::Tensor parse_npy(std::string_view bytes);

/// A dtype that NumPy lacks is widened to float32 or complex64.
void write_npy(const at::Tensor& tensor, const serialize::Sink& sink);

}  // namespace kiln::tools
