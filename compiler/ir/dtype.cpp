#include "compiler/ir/dtype.h"

#include <algorithm>
#include <array>

#include "compiler/ir/internal_error.h"

namespace kiln::ir {
namespace {

struct DTypeRow {
  DType dtype;
  std::string_view name;
  std::int64_t size;
};

constexpr auto kDTypes = std::to_array<DTypeRow>({
    {DType::Float32, "float32", 4},
    {DType::Int64, "int64", 8},
    {DType::Bool, "bool", 1},
    {DType::Float64, "float64", 8},
    {DType::UInt8, "uint8", 1},
    {DType::Int8, "int8", 1},
    {DType::Int16, "int16", 2},
    {DType::Int32, "int32", 4},
    {DType::Float16, "float16", 2},
    {DType::BFloat16, "bfloat16", 2},
    {DType::Complex32, "complex32", 4},
    {DType::Complex64, "complex64", 8},
    {DType::Complex128, "complex128", 16},
    {DType::Float8E5M2, "float8_e5m2", 1},
    {DType::Float8E4M3FN, "float8_e4m3fn", 1},
    {DType::UInt16, "uint16", 2},
    {DType::UInt32, "uint32", 4},
    {DType::UInt64, "uint64", 8},
});

const DTypeRow& row_of(DType dtype) {
  const auto* row = std::ranges::find(kDTypes, dtype, &DTypeRow::dtype);
  check(row != kDTypes.end(), "unknown dtype");
  return *row;
}

}  // namespace

std::string_view name_of(DType dtype) { return row_of(dtype).name; }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* row = std::ranges::find(kDTypes, name, &DTypeRow::name);
  return row == kDTypes.end() ? std::nullopt : std::optional(row->dtype);
}

std::optional<DType> dtype_numbered(int number) {
  const auto* row = std::ranges::find(kDTypes, number, [](const DTypeRow& r) { return static_cast<int>(r.dtype); });
  return row == kDTypes.end() ? std::nullopt : std::optional(row->dtype);
}

std::int64_t size_of(DType dtype) { return row_of(dtype).size; }

bool has_kernels(DType dtype) { return is_float(dtype) || is_integer(dtype) || dtype == DType::Bool; }

}  // namespace kiln::ir
