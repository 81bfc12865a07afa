#include "runtime/record/arguments.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/jit_type.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "compiler/ir/dtype.h"
#include "runtime/record/eligibility.h"

namespace kiln::record {
namespace {

using c10::IValue;
using c10::TypeKind;

/// In the order of `c10::MemoryFormat`.
constexpr std::array<std::string_view, 4> kMemoryFormats{"contiguous_format", "preserve_format", "channels_last",
                                                         "channels_last_3d"};

ir::Argument number_argument(const c10::Scalar& number) {
  if (number.isSymbolic()) throw Untraceable("it uses a symbolic number");
  if (number.isBoolean()) return {number.toBool()};
  if (number.isFloatingPoint()) return {number.toDouble()};
  if (number.isComplex()) return {static_cast<std::complex<double>>(number.toComplexDouble())};
  if (number.type() == c10::kUInt64) throw Untraceable("it uses an integer above 2^63");
  return {number.toLong()};
}

std::optional<c10::Scalar> number_in(const ir::Argument& argument) {
  if (const auto* flag = std::get_if<bool>(&argument.value)) return *flag;
  if (const auto* integer = std::get_if<std::int64_t>(&argument.value)) return *integer;
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  if (const auto* complex = std::get_if<std::complex<double>>(&argument.value)) return c10::complex<double>(*complex);
  return std::nullopt;
}

std::optional<IValue> boxed_tensor(const ir::Argument& argument, c10::function_ref<at::Tensor(ir::ValueId)> read) {
  if (const auto* ref = std::get_if<ir::ValueRef>(&argument.value)) return read(ref->id);
  if (std::holds_alternative<std::monostate>(argument.value)) return at::Tensor();
  const auto number = number_in(argument);
  if (!number) return std::nullopt;
  // The tensor may outlive the caller's inference mode.
  const c10::InferenceMode ordinary(false);
  return at::native::wrapped_scalar_tensor(*number);
}

/// The element type of a list as the dispatcher holds it, where enums and symbolic sizes are plain numbers.
c10::TypePtr boxed_type(const c10::TypePtr& type) {
  switch (type->kind()) {
    case TypeKind::SymIntType:
    case TypeKind::ScalarTypeType:
    case TypeKind::LayoutType:
    case TypeKind::MemoryFormatType:
      return c10::IntType::get();
    default:
      return type;
  }
}

std::optional<IValue> boxed_list(const ir::Argument& argument, const c10::TypePtr& element,
                                 c10::function_ref<at::Tensor(ir::ValueId)> read) {
  const auto* items = std::get_if<ir::Argument::List>(&argument.value);
  if (items == nullptr) return std::nullopt;
  c10::impl::GenericList list(boxed_type(element));
  list.reserve(items->size());
  for (const ir::Argument& item : *items) {
    auto boxed = to_boxed(item, *element, read);
    if (!boxed) return std::nullopt;
    list.push_back(std::move(*boxed));
  }
  return list;
}

std::optional<IValue> boxed_name(const std::string& name, TypeKind kind) {
  if (kind == TypeKind::StringType) return name;
  if (kind == TypeKind::DeviceObjType && name == "cpu") return c10::Device(c10::kCPU);
  if (kind == TypeKind::LayoutType && name == "strided") return c10::kStrided;
  if (kind == TypeKind::ScalarTypeType) {
    if (const auto dtype = ir::dtype_named(name)) return static_cast<c10::ScalarType>(*dtype);
  }
  if (kind == TypeKind::MemoryFormatType) {
    const auto* format = std::ranges::find(kMemoryFormats, name);
    if (format != kMemoryFormats.end()) return static_cast<c10::MemoryFormat>(format - kMemoryFormats.begin());
  }
  return std::nullopt;
}

}  // namespace

bool takes_scalar(const c10::Argument& formal) {
  const c10::Type& type = *formal.real_type();
  return (type.kind() == TypeKind::OptionalType ? type.containedType(0)->kind() : type.kind()) == TypeKind::NumberType;
}

c10::Scalar wrapped_number(const at::Tensor& tensor) {
  const void* data = tensor.const_data_ptr();
  switch (tensor.scalar_type()) {
    case c10::kBool:
      return *static_cast<const bool*>(data);
    case c10::kLong:
      return *static_cast<const std::int64_t*>(data);
    case c10::kDouble:
      return *static_cast<const double*>(data);
    case c10::kComplexDouble:
      return *static_cast<const c10::complex<double>*>(data);
    default:
      throw Untraceable("it uses a number of type " + std::string(c10::toString(tensor.scalar_type())));
  }
}

ir::Argument to_argument(const IValue& value, const c10::Type& type,
                         c10::function_ref<ir::ValueId(const at::Tensor&)> name) {
  if (value.isNone()) return {};
  switch (type.kind()) {
    case TypeKind::OptionalType:
      return to_argument(value, *type.containedType(0), name);
    case TypeKind::TensorType: {
      const at::Tensor& tensor = value.toTensor();
      if (!tensor.defined()) return {};
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return number_argument(wrapped_number(tensor));
      return {ir::ValueRef{name(tensor)}};
    }
    case TypeKind::ListType: {
      ir::Argument::List items;
      for (const IValue& item : value.toListRef()) items.push_back(to_argument(item, *type.containedType(0), name));
      return {std::move(items)};
    }
    case TypeKind::ScalarTypeType:
      if (const auto dtype = ir::dtype_numbered(static_cast<int>(value.toInt()))) {
        return {std::string(ir::name_of(*dtype))};
      }
      throw Untraceable("it makes a quantised or packed tensor");
    case TypeKind::DeviceObjType:
      if (value.toDevice().is_cpu()) return {std::string("cpu")};
      throw Untraceable("it uses the device " + value.toDevice().str());
    case TypeKind::LayoutType:
      if (value.toLayout() == c10::kStrided) return {std::string("strided")};
      throw Untraceable("it makes a sparse or blocked tensor");
    case TypeKind::MemoryFormatType:
      return {std::string(kMemoryFormats.at(value.toInt()))};
    case TypeKind::StringType:
      return {value.toStringRef()};
    case TypeKind::GeneratorType:
      if (!value.toGenerator().defined() || value.toGenerator() == at::detail::getDefaultCPUGenerator()) return {};
      throw Untraceable("it draws from a generator of its own");
    default:
      if (value.isScalar() && type.kind() != TypeKind::QSchemeType) return number_argument(value.toScalar());
      throw Untraceable("it passes an op a value of type " + type.str());
  }
}

std::optional<IValue> to_boxed(const ir::Argument& argument, const c10::Type& type,
                               c10::function_ref<at::Tensor(ir::ValueId)> read) {
  const auto number = number_in(argument);
  switch (type.kind()) {
    case TypeKind::OptionalType:
      if (std::holds_alternative<std::monostate>(argument.value)) return IValue();
      return to_boxed(argument, *type.containedType(0), read);
    case TypeKind::TensorType:
      return boxed_tensor(argument, read);
    case TypeKind::ListType:
      return boxed_list(argument, type.containedType(0), read);
    case TypeKind::NumberType:
      if (number) return *number;
      return std::nullopt;
    case TypeKind::BoolType:
    case TypeKind::SymBoolType:
      if (number && number->isBoolean()) return number->toBool();
      return std::nullopt;
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      if (number && number->isIntegral(/*includeBool=*/false)) return number->toLong();
      return std::nullopt;
    case TypeKind::FloatType:
    case TypeKind::SymFloatType:
      if (number && !number->isComplex()) return number->toDouble();
      return std::nullopt;
    case TypeKind::ComplexType:
      if (number) return number->toComplexDouble();
      return std::nullopt;
    default:
      if (const auto* name = std::get_if<std::string>(&argument.value)) return boxed_name(*name, type.kind());
      return std::nullopt;
  }
}

}  // namespace kiln::record
