#pragma once

#include <string>
#include <string_view>

#include "compiler/ir/dtype.h"
#include "compiler/ir/layout.h"

namespace kiln::tools {

/// The contents of a NumPy .npy file.
struct NpyArray {
  ir::DType dtype = ir::DType::Float32;
  ir::Shape sizes;
  bool column_major = false;
  /// Exactly the elements, in this machine's byte order.
  std::string data;
};

bool numpy_has(ir::DType dtype);

/// Reads versions 1 to 3, in either byte order. Throws `FormatError` for anything but an array of plain numbers.
NpyArray parse_npy(std::string_view bytes);
/// What comes before the elements of a row-major array, whose dtype NumPy has.
std::string npy_header(ir::DType dtype, const ir::Shape& sizes);

}  // namespace kiln::tools
