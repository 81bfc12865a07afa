// What the two programs of the digits example share: the data and a stopwatch. The model is not here.
#pragma once

#include <ATen/core/TensorBody.h>

#include <chrono>
#include <filesystem>
#include <functional>

namespace digits {

inline constexpr const char* kCredit =
    "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning "
    "Repository, as scikit-learn ships it";

struct Examples {
  at::Tensor images;  ///< float32 [n, 64]: 8 by 8 pixels, from 0 to 1.
  at::Tensor labels;  ///< int64 [n].
};

struct Dataset {
  Examples training;
  /// Every fifth digit.
  Examples held_out;
};

/// Reads scikit-learn's `datasets/data/digits.csv.gz`.
Dataset read_dataset(const std::filesystem::path& path);

/// What the uncompiled model did with the held-out digits, for the program that cannot run it.
struct EagerResults {
  at::Tensor logits;
  double one_digit_ms = 0;
  double all_digits_ms = 0;

  void write(const std::filesystem::path& path) const;
  static EagerResults read(const std::filesystem::path& path);
};

using Clock = std::chrono::steady_clock;
double milliseconds_since(Clock::time_point start);
/// Over half a second of calls.
double median_milliseconds(const std::function<void()>& call);

}  // namespace digits
