// Measures resident memory over many calls and many models, and exits with 1 where it grows.

#include <kiln/kiln.h>
#include <malloc.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>
#include <unistd.h>

#include <format>
#include <fstream>
#include <functional>
#include <iostream>
#include <string>

namespace {

/// Leaking one page of machine code a round, or 16 bytes a call, would pass this.
constexpr double kMostGrowthInMegabytes = 1.5;

double resident_megabytes() {
  malloc_trim(0);
  double total_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1e6;
}

bool stays_flat(const std::string& what, int rounds, const std::function<void(int)>& work) {
  // The first rounds page in LibTorch's and LLVM's code and fill the allocator's pools.
  for (int round = 0; round < rounds / 10; ++round) work(round);
  const double before = resident_megabytes();
  for (int round = 0; round < rounds; ++round) work(round);
  const double growth = resident_megabytes() - before;
  std::cout << std::format("{} {}: {:.1f} MB resident, {:+.2f} MB\n", rounds, what, before, growth);
  return growth < kMostGrowthInMegabytes;
}

torch::nn::Sequential make_mlp(int width, double slope) {
  using torch::nn::Linear;
  const torch::nn::LeakyReLU leaky(torch::nn::LeakyReLUOptions().negative_slope(slope));
  torch::nn::Sequential net(Linear(8, width), torch::nn::Tanh(), Linear(width, width), leaky, Linear(width, 8));
  net->eval();
  return net;
}

}  // namespace

int main() {
  const torch::Tensor x = torch::randn({1, 8});
  torch::nn::Sequential net = make_mlp(8, 0.1);
  kiln::Compiled fast = kiln::compile(net, {.strict = true});

  bool is_flat = stays_flat("calls with gradients enabled", 100'000, [&](int) { fast(x); });
  const torch::NoGradGuard no_grad;
  is_flat &= stays_flat("calls", 100'000, [&](int) { fast(x); });
  is_flat &= stays_flat("rounds of compile, call and destroy", 1'000, [&](int round) {
    // A slope of its own gives each round other machine code. The widths repeat, since the traced eager run pages in
    // more of the BLAS library for each new size.
    kiln::compile(make_mlp(8 + round % 100, 1e-4 * (round + 1)), {.strict = true})(x);
  });
  return is_flat ? 0 : 1;
}
