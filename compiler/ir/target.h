#pragma once

#include <cstdint>
#include <string>

#include "compiler/ir/dtype.h"

namespace kiln::ir {

constexpr std::int64_t kCacheLineBytes = 64;

enum class Family : std::uint8_t { X86, Arm };

/// Which of the dots of bytes a CPU does best: `DotCentredBytes`, `DotBytes` or `DotSignedBytes`.
enum class ByteDot : std::uint8_t { Centred, Unsigned, Signed };

/// All that the compiler knows of a CPU. One generator serves every instruction set through it.
struct Target {
  Family family = Family::X86;
  std::int64_t vector_bytes = 16;
  /// Less than `vector_bytes` only where tests emulate wider vectors.
  std::int64_t register_bytes = 16;
  std::int64_t vector_registers = 16;
  std::int64_t l1_bytes = 32 << 10;
  std::int64_t l2_bytes = 512 << 10;
  /// How many threads to tune for. Any number can run the result, and gets the same bits.
  std::int64_t threads = 1;
  /// The code runs when weights change or a result needs repair, and not on every call.
  bool runs_seldom = false;
  /// LLVM's names for the instructions that may be used, and for the processor to tune for.
  std::string architecture = "x86-64";
  std::string features = {};
  std::string tune_for = "generic";
  ByteDot byte_dot = ByteDot::Centred;
  /// Whether one instruction does a `DotPairs`.
  bool dots_pairs = false;

  [[nodiscard]] std::int64_t lanes(DType dtype) const { return vector_bytes / size_of(dtype); }
  /// SSE2 alone has neither a fused multiply-add nor a conversion of float16.
  [[nodiscard]] bool is_bare_sse2() const { return family == Family::X86 && register_bytes == 16; }
  [[nodiscard]] bool masks_memory() const { return register_bytes > 16; }
  /// Whether a product can take any lane of a register for one of its factors, at no cost.
  [[nodiscard]] bool multiplies_by_lane() const { return family == Family::Arm; }
};

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace kiln::ir
