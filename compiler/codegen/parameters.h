#pragma once

#include <vector>

#include "compiler/codegen/arithmetic.h"
#include "compiler/lower/kernel.h"

namespace kiln::codegen {

/// A kernel's buffers, variable sizes and numbers, loaded once as it begins.
///
/// Kernels are emitted on several threads, and may serve other formulas than those that they were lowered with. So the
/// generator never computes with a formula: it computes with these values.
class Parameters {
 public:
  Parameters(Builder& builder, const lower::Kernel& kernel, llvm::Value* array);

  [[nodiscard]] llvm::Value* buffer(std::int64_t number) const { return buffers_[number]; }
  [[nodiscard]] llvm::Value* number(std::int64_t which) const { return numbers_[which]; }
  [[nodiscard]] llvm::Value* value_of(ir::Size size) const;
  [[nodiscard]] bool sizes_vary() const { return !sizes_.empty(); }

 private:
  Builder& b_;
  ir::Sizes sizes_;
  std::vector<llvm::Value*> buffers_;
  std::vector<llvm::Value*> values_;
  std::vector<llvm::Value*> numbers_;
};

}  // namespace kiln::codegen
