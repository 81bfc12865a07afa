#include "compiler/codegen/parameters.h"

#include <algorithm>

namespace kiln::codegen {

Parameters::Parameters(Builder& builder, const lower::Kernel& kernel, llvm::Value* array)
    : b_(builder), sizes_(variable_sizes(kernel)) {
  std::int64_t count = 1;
  for (const lower::Instr& instr : kernel.body) {
    if (instr.kind == lower::Instr::Kind::Load) count = std::max(count, instr.number + 1);
  }
  if (kernel.journal.parameter > 0) count = kernel.journal.parameter + 2;
  const auto load = [&](llvm::Type* type, std::int64_t i) {
    return b_.CreateLoad(type, b_.CreateConstGEP1_64(b_.getPtrTy(), array, i));
  };
  for (std::int64_t i = 0; i < count; ++i) buffers_.push_back(load(b_.getPtrTy(), i));
  for (std::int64_t i = 0; i < std::ssize(sizes_); ++i) values_.push_back(load(b_.getInt64Ty(), count + i));
  for (const lower::Instr& instr : kernel.body) {
    if (instr.kind != lower::Instr::Kind::Parameter) continue;
    llvm::Type* type = type_of(b_, instr.dtype);
    llvm::Value* bits = load(b_.getInt64Ty(), count + std::ssize(sizes_) + instr.number);
    numbers_.push_back(b_.CreateBitCast(b_.CreateTrunc(bits, b_.getIntNTy(type->getScalarSizeInBits())), type));
  }
}

llvm::Value* Parameters::value_of(ir::Size size) const {
  if (size.is_constant()) return b_.getInt64(size.fixed());
  return values_.at(std::ranges::find(sizes_, size) - sizes_.begin());
}

}  // namespace kiln::codegen
