// Prints this machine's FMA peak and memory bandwidth as JSON, for the benchmark runner.
#include <iostream>

#include "bench/limits.h"

int main(int argc, char** argv) {
  const int threads = argc == 2 ? kiln::bench::parse_threads(argv[1]) : 0;
  if (threads == 0) {
    std::cerr << "usage: machine_limits THREADS\n";
    return 2;
  }
  std::cout << R"({"instruction_set": ")" << kiln::bench::instruction_set() << R"(", "fma_gflops": )"
            << kiln::bench::measure_fma_peak(threads) << R"(, "read_gb_per_second": )"
            << kiln::bench::measure_read_bandwidth(threads) << "}\n";
}
