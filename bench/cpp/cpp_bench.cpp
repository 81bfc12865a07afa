// Measures kiln's C++ wrapper against eager LibTorch, and how its throughput grows with the threads that call it.
#include <kiln/kiln.h>
#include <malloc.h>
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <format>
#include <functional>
#include <future>
#include <iostream>
#include <latch>
#include <limits>
#include <stdexcept>

namespace kiln::bench {
namespace {

namespace nn = torch::nn;
using Clock = std::chrono::steady_clock;
using Call = std::function<void()>;

constexpr int kRounds = 11;
constexpr double kRoundSeconds = 0.08;

struct Case {
  std::string name;
  nn::Sequential model;
  std::vector<std::int64_t> sizes;
  /// 0 where memory is the limit.
  double flops = 0;
};

at::Tensor ten_pointwise_ops(const at::Tensor& x) {
  return ((torch::tanh(torch::relu(x * 1.5 + 0.25) - x) * x).abs() + 1).sqrt() * 0.5;
}

std::vector<Case> make_cases() {
  const nn::Sequential policy(nn::Linear(64, 256), nn::Tanh(), nn::Linear(256, 256), nn::Tanh(), nn::Linear(256, 8));
  const nn::Sequential autoencoder(nn::Linear(784, 128), nn::ReLU(), nn::Linear(128, 3), nn::ReLU(), nn::Linear(3, 128),
                                   nn::ReLU(), nn::Linear(128, 784));
  return {
      {"policy_mlp", policy, {1, 64}, 2.0 * (64 + 256 + 8) * 256},
      {"autoencoder", autoencoder, {32, 784}, 2.0 * 32 * 2 * (784 + 3) * 128},
      {"10 pointwise ops, 4M", nn::Sequential(nn::Functional(ten_pointwise_ops)), {1 << 22}},
      {"Linear + GELU", nn::Sequential(nn::Linear(384, 1536), nn::GELU()), {128, 384}, 2.0 * 128 * 384 * 1536},
  };
}

/// Throws unless compiled code gives eager's result, on other values than it traced.
Compiled compile_and_check(Case& subject, int threads, bool assume_pure = false) {
  subject.model->eval();
  Compiled fast = compile(subject.model, {.strict = true, .threads = threads, .assume_pure = assume_pure});
  fast->warm_up({torch::randn(subject.sizes)});
  const at::Tensor input = torch::randn(subject.sizes);
  const at::Tensor expected = subject.model->forward(input);
  if (!torch::allclose(fast->forward(input), expected, 1e-4, 1e-5) || explain(fast).compiled_calls == 0) {
    throw std::runtime_error(subject.name + " did not give eager's result from compiled code");
  }
  return fast;
}

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The seconds of each call in a round.
std::vector<double> time_round(const Call& call) {
  std::vector<double> times;
  for (const Clock::time_point begin = Clock::now(); times.size() < 3 || seconds_since(begin) < kRoundSeconds;) {
    const Clock::time_point start = Clock::now();
    call();
    times.push_back(seconds_since(start));
  }
  return times;
}

/// The median of each measurement. They take turns, so that a noisy moment hits both.
std::pair<double, double> interleave(const std::function<double()>& first, const std::function<double()>& second) {
  std::vector<double> firsts;
  std::vector<double> seconds;
  for (int round = 0; round < kRounds; ++round) {
    firsts.push_back(first());
    seconds.push_back(second());
  }
  return {median(firsts), median(seconds)};
}

/// Calls a second, over all of `callers` threads.
double throughput(Compiled& fast, const at::Tensor& input, int callers) {
  std::latch start_line(callers);
  const auto caller = [&] {
    const torch::NoGradGuard no_grad;
    const at::Tensor own_input = input.clone();
    start_line.arrive_and_wait();
    const Clock::time_point start = Clock::now();
    const std::size_t calls = time_round([&] { fast->forward(own_input); }).size();
    return static_cast<double>(calls) / seconds_since(start);
  };
  std::vector<std::future<double>> rates(callers);
  for (std::future<double>& rate : rates) rate = std::async(std::launch::async, caller);
  double total = 0;
  for (std::future<double>& rate : rates) total += rate.get();
  return total;
}

void compare_callers(std::vector<Case>& cases) {
  std::cout << "One wrapper with threads = 1, calls a second:\n\n"
               "| model                | 1 caller | 2 callers | ratio |\n"
               "| -------------------- | -------: | --------: | ----: |\n";
  for (Case& subject : cases) {
    Compiled fast = compile_and_check(subject, 1);
    const at::Tensor input = torch::randn(subject.sizes);
    const auto [one, two] =
        interleave([&] { return throughput(fast, input, 1); }, [&] { return throughput(fast, input, 2); });
    std::cout << std::format("| {:20} | {:8.0f} | {:9.0f} | {:4.2f}x |\n", subject.name, one, two, two / one);
  }
}

void compare_with_eager(std::vector<Case>& cases, double peak) {
  std::cout << "Medians, float32:\n\n"
               "| model                | eager, us | kiln, us | speed-up | of FMA peak |\n"
               "| -------------------- | --------: | -------: | -------: | ----------: |\n";
  for (Case& subject : cases) {
    Compiled fast = compile_and_check(subject, 0);
    const at::Tensor input = torch::randn(subject.sizes);
    const auto [eager, compiled] =
        interleave([&] { return median(time_round([&] { subject.model->forward(input); })); },
                   [&] { return median(time_round([&] { fast->forward(input); })); });
    const std::string share = subject.flops > 0 ? std::format("{:.0f}%", subject.flops / compiled / 1e7 / peak) : "-";
    std::cout << std::format("| {:20} | {:9.1f} | {:8.1f} | {:7.2f}x | {:>11} |\n", subject.name, eager * 1e6,
                             compiled * 1e6, eager / compiled, share);
  }
}

void compare_with_assume_pure(std::vector<Case>& cases) {
  std::cout << "What following costs, medians:\n\n"
               "| model                | assume_pure, us | followed, us | more for each op, us |\n"
               "| -------------------- | --------------: | -----------: | -------------------: |\n";
  for (Case& subject : cases) {
    Compiled pure = compile_and_check(subject, 0, /*assume_pure=*/true);
    Compiled followed = compile_and_check(subject, 0);
    const at::Tensor input = torch::randn(subject.sizes);
    const auto [without, with] = interleave([&] { return median(time_round([&] { pure->forward(input); })); },
                                            [&] { return median(time_round([&] { followed->forward(input); })); });
    double ops = 0;
    const Report report = explain(pure);
    for (const auto& [op, count] : report.jit_ops) ops += static_cast<double>(count);
    std::cout << std::format("| {:20} | {:15.1f} | {:12.1f} | {:20.2f} |\n", subject.name, without * 1e6, with * 1e6,
                             (with - without) * 1e6 / ops);
  }
}

void run_cases(int threads, double peak_gflops) {
  // By default glibc returns large blocks to the system, and eager would pay page faults for each temporary.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  torch::manual_seed(0);
  torch::set_num_threads(threads);
  const torch::NoGradGuard no_grad;
  std::vector<Case> cases = make_cases();
  compare_with_eager(cases, peak_gflops);
  std::cout << '\n';
  compare_with_assume_pure(cases);
  std::cout << '\n';
  // Otherwise the pool would spin after eager's calls, on a core that a caller needs.
  torch::set_num_threads(1);
  compare_callers(cases);
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: cpp_bench THREADS PEAK_GFLOPS");
  kiln::bench::run_cases(std::stoi(argv[1]), std::stod(argv[2]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "cpp_bench: " << error.what() << '\n';
  return 1;
}
