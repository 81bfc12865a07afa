#pragma once

#include <string_view>

namespace kiln::bench {

/// The widest of "avx512", "avx2" and "baseline" that the CPU has and `KILN_CPU` allows.
std::string_view instruction_set();

/// The float32 GFLOP/s of multiply-adds that wait for nothing, as the best of several trials.
double measure_fma_peak(int threads);

/// The GB/s at which a buffer far larger than the caches is read, as the best of several trials.
double measure_read_bandwidth(int threads);

/// Gives 0 for anything but a positive number.
int parse_threads(std::string_view text);

}  // namespace kiln::bench
