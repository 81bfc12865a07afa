// Streams blocks through a saved model inside a real-time section of Clang's RealtimeSanitizer, with which
// python/test_real_time.py links it. It prints the sum of each block's output.
#include <ATen/ops/from_blob.h>
#include <kiln/kiln.h>

#include <array>
#include <cstdio>
#include <thread>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the sanitizer's own names
extern "C" void __rtsan_ensure_initialized();
extern "C" void __rtsan_realtime_enter();
extern "C" void __rtsan_realtime_exit();
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

int main(int /*argc*/, char** argv) try {
  __rtsan_ensure_initialized();
  kiln::Compiled model = kiln::load(argv[1], {.threads = 1});
  const bool is_bound = std::string_view(argv[2]) == "bound";
  std::array<float, 64> samples{};
  std::array<float, 64> filtered{};
  const at::Tensor x = at::from_blob(samples.data(), {1, 1, 64});
  kiln::BoundCall call(model, {x}, {at::from_blob(filtered.data(), {1, 1, 64})});
  if (!call.is_real_time()) return 1;

  // More blocks than it takes the checks on the weights to go round once.
  std::array<float, 600> sums{};
  std::thread([&] {
    __rtsan_realtime_enter();
    for (std::size_t block = 0; block < sums.size(); ++block) {
      for (std::size_t i = 0; i < samples.size(); ++i) samples[i] = static_cast<float>((block + i) % 7) - 3;
      is_bound ? call.run() : void(model(x));
      for (const float value : filtered) sums[block] += value;
    }
    __rtsan_realtime_exit();
  }).join();
  for (const float sum : sums) std::printf("%.6f\n", sum);
  return kiln::explain(model).compiled_calls == std::ssize(sums) ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
