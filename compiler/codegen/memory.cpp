#include "compiler/codegen/memory.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "compiler/codegen/control_flow.h"

namespace kiln::codegen {
namespace {

using llvm::Value;
using Mask = llvm::SmallVector<int, 16>;

/// Up to this stride, whole vectors and shuffles beat loading each lane.
constexpr std::int64_t kWidestShuffledStride = 4;

ir::DType in_memory(ir::DType dtype) { return dtype == ir::DType::Bool ? ir::DType::UInt8 : dtype; }

Value* load_run(Builder& b, const Access& access, std::int64_t first, std::int64_t count) {
  return b.CreateAlignedLoad(type_of(b, in_memory(access.dtype), count),
                             element_pointer(b, access.dtype, access.pointer, b.getInt64(first)), llvm::Align(1));
}

Value* lane_pointer(Builder& b, const Access& access, std::int64_t lane) {
  Value* offset =
      access.offsets != nullptr ? b.CreateExtractElement(access.offsets, lane) : b.getInt64(lane * access.stride);
  return element_pointer(b, access.dtype, access.pointer, offset);
}

Value* load_lanes(Builder& b, const Access& access) {
  Value* result = llvm::Constant::getNullValue(type_of(b, in_memory(access.dtype), access.width));
  for (std::int64_t lane = 0; lane < access.active; ++lane) {
    Value* element =
        b.CreateAlignedLoad(type_of(b, in_memory(access.dtype)), lane_pointer(b, access, lane), llvm::Align(1));
    result = b.CreateInsertElement(result, element, lane);
  }
  return result;
}

/// Covers the span of the lanes with vector loads, the last drawn back so as to end with it, and picks the lanes out.
Value* load_shuffled(Builder& b, const Access& access) {
  const std::int64_t reach = (access.active - 1) * access.stride;
  const std::int64_t begin = std::min<std::int64_t>(reach, 0);
  const std::int64_t end = std::max<std::int64_t>(reach, 0) + 1;
  const auto count =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(std::min(access.width, end - begin))));

  Value* result = llvm::Constant::getNullValue(type_of(b, in_memory(access.dtype), access.width));
  for (std::int64_t next = begin; next < end; next += count) {
    const std::int64_t first = std::min(next, end - count);
    Mask spread(access.width, llvm::PoisonMaskElem);
    Mask blend = llvm::createSequentialMask(0, access.width, 0);
    for (std::int64_t lane = 0; lane < access.active; ++lane) {
      const std::int64_t element = lane * access.stride;
      if (element < next || element >= first + count) continue;
      spread[lane] = static_cast<int>(element - first);
      blend[lane] += static_cast<int>(access.width);
    }
    result = b.CreateShuffleVector(result, b.CreateShuffleVector(load_run(b, access, first, count), spread), blend);
  }
  return result;
}

bool is_run(const Access& access) { return access.offsets == nullptr && access.stride == 1; }

Value* lane_pointers(Builder& b, const Access& access) {
  llvm::Type* type = type_of(b, ir::DType::Int64, access.width);
  Value* offsets = access.offsets != nullptr
                       ? access.offsets
                       : b.CreateMul(b.CreateStepVector(type), llvm::ConstantInt::getSigned(type, access.stride));
  return element_pointer(b, access.dtype, access.pointer, offsets);
}

/// Without instructions for masks, LLVM would branch around each lane. A lane that is off goes to the stack instead.
llvm::SmallVector<Value*> diverted_pointers(Builder& b, const Access& access) {
  Value* spare = park(b, {b.getInt64(0)});
  llvm::SmallVector<Value*> pointers;
  for (std::int64_t lane = 0; lane < access.width; ++lane)
    pointers.push_back(b.CreateSelect(b.CreateExtractElement(access.mask, lane), lane_pointer(b, access, lane), spare));
  return pointers;
}

Value* load_masked(Builder& b, const Access& access) {
  llvm::Type* type = type_of(b, in_memory(access.dtype), access.width);
  Value* zero = llvm::Constant::getNullValue(type);
  if (!access.can_mask) {
    Value* result = zero;
    for (const auto [lane, pointer] : llvm::enumerate(diverted_pointers(b, access)))
      result = b.CreateInsertElement(result, b.CreateAlignedLoad(type->getScalarType(), pointer, llvm::Align(1)), lane);
    return result;
  }
  return is_run(access) ? b.CreateMaskedLoad(type, access.pointer, llvm::Align(1), access.mask, zero)
                        : b.CreateMaskedGather(type, lane_pointers(b, access), llvm::Align(1), access.mask, zero);
}

Value* load_raw(Builder& b, const Access& access) {
  if (access.width == 1) return load_run(b, access, 0, 1);
  if (access.mask != nullptr) return load_masked(b, access);
  const bool is_near =
      access.offsets == nullptr && access.stride != 0 && std::abs(access.stride) <= kWidestShuffledStride;
  if (!is_near || access.active == 1) return load_lanes(b, access);
  return access.stride == 1 && access.active == access.width ? load_run(b, access, 0, access.width)
                                                             : load_shuffled(b, access);
}

}  // namespace

Value* element_pointer(Builder& builder, ir::DType dtype, Value* base, Value* index) {
  return builder.CreateGEP(type_of(builder, in_memory(dtype)), base, index);
}

Value* emit_load(Builder& builder, const Access& access) {
  Value* raw = load_raw(builder, access);
  return access.dtype == ir::DType::Bool ? builder.CreateIsNotNull(raw) : raw;
}

void emit_store(Builder& builder, const Access& access, Value* value) {
  if (access.dtype == ir::DType::Bool)
    value = builder.CreateZExt(value, type_of(builder, ir::DType::UInt8, access.width));
  if (access.mask != nullptr) {
    if (!access.can_mask) {
      for (const auto [lane, pointer] : llvm::enumerate(diverted_pointers(builder, access)))
        builder.CreateAlignedStore(builder.CreateExtractElement(value, lane), pointer, llvm::Align(1));
    } else if (is_run(access)) {
      builder.CreateMaskedStore(value, access.pointer, llvm::Align(1), access.mask);
    } else {
      builder.CreateMaskedScatter(value, lane_pointers(builder, access), llvm::Align(1), access.mask);
    }
    return;
  }
  if (access.width > 1 && !is_run(access)) {
    for (std::int64_t lane = 0; lane < access.active; ++lane) {
      builder.CreateAlignedStore(builder.CreateExtractElement(value, lane), lane_pointer(builder, access, lane),
                                 llvm::Align(1));
    }
    return;
  }
  if (access.active < access.width)
    value = builder.CreateShuffleVector(value, llvm::createSequentialMask(0, access.active, 0));
  builder.CreateAlignedStore(value, access.pointer, llvm::Align(1));
}

}  // namespace kiln::codegen
