#pragma once

// What differs between x86-64 and Arm in kiln's own code. The code that kiln generates goes by `ir::Target` instead.
namespace kiln::platform {

#ifdef __aarch64__
constexpr bool kIsArm = true;
#define KILN_FOR_EACH_VECTOR_WIDTH
#else
constexpr bool kIsArm = false;
/// Compiles a function once for each width of vector, and picks one as the program starts.
#define KILN_FOR_EACH_VECTOR_WIDTH [[gnu::target_clones("avx512f", "avx2", "default")]]
#endif

/// Spends a few dozen cycles of a wait for another thread.
inline void pause() {
#ifdef __aarch64__
  // `yield` takes no time on a core with one thread.
  asm volatile("isb");
#else
  __builtin_ia32_pause();
#endif
}

}  // namespace kiln::platform
