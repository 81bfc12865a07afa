#pragma once

// What differs between x86-64 and Arm in kiln's own code. The code that kiln generates goes by `ir::Target` instead.
//
// `pause` spends a few dozen cycles of a wait for another thread. `with_widest_vectors` runs `work`, and all that it
// calls inline, as compiled for this CPU's vectors.
namespace kiln::platform {

#ifdef __aarch64__
constexpr bool kIsArm = true;

// `yield` takes no time on a core with one thread.
inline void pause() { asm volatile("isb"); }

void with_widest_vectors(const auto& work) { work(); }
#else
constexpr bool kIsArm = false;

inline void pause() { __builtin_ia32_pause(); }

[[gnu::target("avx512f"), gnu::flatten]] void with_avx512(const auto& work) { work(); }
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const auto& work) { work(); }

void with_widest_vectors(const auto& work) {
  if (__builtin_cpu_supports("avx512f")) return with_avx512(work);
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
  work();
}
#endif

}  // namespace kiln::platform
