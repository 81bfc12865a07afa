#pragma once

#include <array>
#include <string_view>

#include "compiler/ir/dtype.h"

namespace kiln::serialize {

/// A class of the module `torch` by which `torch.save` gives a storage's element type. Newer types have none: their
/// storage is `torch.storage.UntypedStorage`, and each tensor names its own dtype.
struct StorageClass {
  ir::DType dtype;
  std::string_view name;
};

inline constexpr std::array<StorageClass, 12> kStorageClasses = {{
    {ir::DType::UInt8, "ByteStorage"},
    {ir::DType::Int8, "CharStorage"},
    {ir::DType::Int16, "ShortStorage"},
    {ir::DType::Int32, "IntStorage"},
    {ir::DType::Int64, "LongStorage"},
    {ir::DType::Float16, "HalfStorage"},
    {ir::DType::Float32, "FloatStorage"},
    {ir::DType::Float64, "DoubleStorage"},
    {ir::DType::Complex64, "ComplexFloatStorage"},
    {ir::DType::Complex128, "ComplexDoubleStorage"},
    {ir::DType::Bool, "BoolStorage"},
    {ir::DType::BFloat16, "BFloat16Storage"},
}};

}  // namespace kiln::serialize
