#pragma once

#include <cstdint>
#include <string>

#include "compiler/ir/dtype.h"

namespace kiln::ir {

constexpr std::int64_t kCacheLineBytes = 64;

/// All that the compiler knows of a CPU. One generator serves every instruction set through it.
struct Target {
  std::int64_t vector_bytes = 16;
  std::int64_t vector_registers = 16;
  std::int64_t l1_bytes = 32 << 10;
  std::int64_t l2_bytes = 512 << 10;
  /// How many threads to tune for. Any number can run the result, and gets the same bits.
  std::int64_t threads = 1;
  /// LLVM's names for the instructions that may be used, and for the processor to tune for.
  std::string architecture = "x86-64";
  std::string features = {};
  std::string tune_for = "generic";
  /// Whether one instruction does a `DotBytes`, and one a `DotPairs`.
  bool dots_bytes = false;
  bool dots_pairs = false;

  [[nodiscard]] std::int64_t lanes(DType dtype) const { return vector_bytes / size_of(dtype); }
};

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace kiln::ir
