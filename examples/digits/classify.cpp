// Loads the file that train.cpp saved and classifies the held-out digits. This program does not contain the model.
#include <kiln/kiln.h>

#include <cstdio>
#include <iostream>

#include "digits.h"

namespace {

void print_speed(const char* what, double compiled_ms, double eager_ms) {
  std::printf("%-21s %.4f ms, against eager's %.4f ms: %.1fx\n", what, compiled_ms, eager_ms, eager_ms / compiled_ms);
}

/// Returns whether the results are good.
bool classify(const digits::Examples& examples, const std::filesystem::path& folder) {
  const torch::NoGradGuard no_grad;
  const torch::Tensor one_digit = examples.images.narrow(0, 0, 1);

  const digits::Clock::time_point start = digits::Clock::now();
  kiln::Compiled model = kiln::load(folder / "digits.pt");
  const double load_ms = digits::milliseconds_since(start);
  model->forward(one_digit);
  const double first_result_ms = digits::milliseconds_since(start);

  const digits::EagerResults eager = digits::EagerResults::read(folder / "eager.txt");
  const torch::Tensor logits = model->forward(examples.images);
  const std::int64_t count = examples.labels.size(0);
  const auto right = logits.argmax(1).eq(examples.labels).sum().item<std::int64_t>();
  const auto as_eager = logits.argmax(1).eq(eager.logits.argmax(1)).sum().item<std::int64_t>();
  const double accuracy = 100.0 * static_cast<double>(right) / static_cast<double>(count);

  std::printf("accuracy              %.1f%% (%ld of %ld held-out digits)\n", accuracy, right, count);
  std::printf("agreement with eager  %ld of %ld digits; logits differ by at most %.1e\n", as_eager, count,
              (logits - eager.logits).abs().max().item<double>());
  std::printf("time to first result  %.1f ms, of which %.1f ms to load\n", first_result_ms, load_ms);
  print_speed("one digit", digits::median_milliseconds([&] { model->forward(one_digit); }), eager.one_digit_ms);
  print_speed("all held-out digits", digits::median_milliseconds([&] { model->forward(examples.images); }),
              eager.all_digits_ms);

  const kiln::Report report = kiln::explain(model);
  std::cout << '\n' << report << '\n';
  return accuracy > 95 && logits.allclose(eager.logits, 1e-4, 1e-4) && report.fallback_calls == 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: digits_classify DIGITS_CSV_GZ FOLDER_FROM_DIGITS_TRAIN\n";
    return 2;
  }
  try {
    if (classify(digits::read_dataset(argv[1]).held_out, argv[2])) return 0;
    std::cerr << "the loaded model is inaccurate, differs from eager, or did not run compiled\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
