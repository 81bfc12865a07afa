#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln::ir {

/// An element type. The numbers are `c10::ScalarType`'s, so that a cast converts either way.
enum class DType : std::int8_t {
  UInt8 = 0,
  Int8 = 1,
  Int16 = 2,
  Int32 = 3,
  Int64 = 4,
  Float16 = 5,
  Float32 = 6,
  Float64 = 7,
  Complex32 = 8,
  Complex64 = 9,
  Complex128 = 10,
  Bool = 11,
  BFloat16 = 15,
  Float8E5M2 = 23,
  Float8E4M3FN = 24,
  UInt16 = 27,
  UInt32 = 28,
  UInt64 = 29,
};

/// The name that Python gives the type, without `torch.`.
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
/// The type with a `c10::ScalarType`'s number, or nothing for those that kiln does not trace (quantised, packed).
std::optional<DType> dtype_numbered(int number);
std::int64_t size_of(DType dtype);

/// Whether generated kernels compute in this type. They also load and store the halves, and the rest run as ATen steps.
bool has_kernels(DType dtype);

constexpr bool is_float(DType dtype) { return dtype == DType::Float32 || dtype == DType::Float64; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
/// The type in which arithmetic on `dtype` is done.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::Int8 && dtype <= DType::Int64; }
constexpr bool is_integer(DType dtype) { return dtype == DType::UInt8 || is_signed_integer(dtype); }

}  // namespace kiln::ir
