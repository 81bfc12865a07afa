// Prints this machine's FMA peak and memory bandwidth as JSON. The loops are assembly, because a compiler folds them or
// spills their accumulators.
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

namespace {

#ifdef __aarch64__
/// Gives the floating-point operations that it did. Sixteen chains cover a latency of four cycles on four units.
double multiply_add(std::string_view /*instructions*/, std::int64_t rounds) {
  const auto vectors = static_cast<double>(rounds * 16);
  asm volatile(
      ".irp i,0,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\nmovi v\\i\\().4s, 0\n.endr\n1:\n"
      ".irp i,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\nfmla v\\i\\().4s, v0.4s, v0.4s\n.endr\n"
      "subs %0, %0, 1\nb.ne 1b\n"
      : "+r"(rounds)
      :
      : "cc", "v0", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29",
        "v30", "v31");
  return vectors * 2 * 4;
}

std::string_view instruction_set() { return "NEON"; }
#else
// Twelve independent chains cover a latency of up to six cycles on two ports. They hold zeros, never denormals.
constexpr int kChains = 12;
#define KILN_EACH_CHAIN(instruction) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction "\n.endr\n"
#define KILN_LOOP(count, before, body, after)                                                                   \
  asm volatile(before "\n.p2align 6\n1:\n" body "dec %0\njnz 1b\n" after                                        \
               : "+r"(count)                                                                                    \
               :                                                                                                \
               : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
                 "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

/// Gives the floating-point operations that it did.
double multiply_add(std::string_view instructions, std::int64_t rounds) {
  const auto vectors = static_cast<double>(rounds * kChains);
  if (instructions == "avx512") {
    KILN_LOOP(rounds, "vzeroall", KILN_EACH_CHAIN("vfmadd231ps %%zmm14, %%zmm15, %%zmm\\i"), "vzeroupper");
    return vectors * 2 * 16;
  }
  if (instructions == "avx2") {
    KILN_LOOP(rounds, "vzeroall", KILN_EACH_CHAIN("vfmadd231ps %%ymm14, %%ymm15, %%ymm\\i"), "vzeroupper");
    return vectors * 2 * 8;
  }
  // Without FMA, each chain is a product into a scratch register and a sum.
  KILN_LOOP(rounds, KILN_EACH_CHAIN("xorps %%xmm\\i, %%xmm\\i") "xorps %%xmm15, %%xmm15",
            KILN_EACH_CHAIN("movaps %%xmm15, %%xmm14\nmulps %%xmm15, %%xmm14\naddps %%xmm14, %%xmm\\i"), "");
  return vectors * 2 * 4;
}

/// The widest that the CPU has and `KILN_CPU` allows.
std::string_view instruction_set() {
  const char* variable = std::getenv("KILN_CPU");
  const std::string_view cap = variable == nullptr ? "" : variable;
  if (cap == "baseline" || !__builtin_cpu_supports("x86-64-v3")) return "baseline";
  return cap == "avx2" || !__builtin_cpu_supports("x86-64-v4") ? "avx2" : "avx512";
}
#endif

/// Loads a word of each cache line, which brings in the whole line. Several streams keep more loads in flight than one.
double read_lines(const std::vector<std::uint64_t>& words, std::size_t part, std::size_t parts) {
  constexpr std::size_t kStreams = 4;
  constexpr std::size_t kWordsInLine = 8;
  const std::size_t length = words.size() / parts / kStreams;
  const volatile std::uint64_t* first = &words[part * kStreams * length];
  for (std::size_t word = 0; word < length; word += kWordsInLine) {
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      [[maybe_unused]] const std::uint64_t value = first[stream * length + word];
    }
  }
  return static_cast<double>(kStreams * length * sizeof(std::uint64_t));
}

/// In billions a second, where each thread's `work` gives how much it did.
template <typename Work>
double best_rate(int threads, int trials, const Work& work) {
  double best = 0;
  for (int trial = 0; trial < trials; ++trial) {
    double done = 0;
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : done)
    done += work(omp_get_thread_num());
    best = std::max(best, done / (omp_get_wtime() - start) / 1e9);
  }
  return best;
}

double measure_fma_peak(int threads) {
  return best_rate(threads, 20,
                   [instructions = instruction_set()](int) { return multiply_add(instructions, 4'000'000); });
}

/// Of a buffer far larger than the caches.
double measure_read_bandwidth(int threads) {
  constexpr std::size_t kBytes = std::size_t{512} << 20;
  // Pages that were never written would all be the same page.
  const std::vector<std::uint64_t> words(kBytes / sizeof(std::uint64_t), 1);
  return best_rate(threads, 5, [&](int thread) { return read_lines(words, thread, threads); });
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 1;
  std::cout << R"({"instruction_set": ")" << instruction_set() << R"(", "fma_gflops": )" << measure_fma_peak(threads)
            << R"(, "read_gb_per_second": )" << measure_read_bandwidth(threads) << "}\n";
}
