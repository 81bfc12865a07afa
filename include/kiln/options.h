#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kiln {

/// What matrix products, recurrent layers and convolutions compute in. Inputs and outputs keep their dtypes.
enum class Precision : std::uint8_t {
  /// The model's own dtypes.
  Full,
  BFloat16,
  Int8,
  /// For the weights of products. Convolutions, and products that score a vocabulary, take `Int8`.
  Int4,
};

/// How a model is compiled and run. Options are saved with it.
struct Options {
  /// Promises that no weight changes through memory that is shared, mapped or borrowed, so that none is checksummed.
  bool frozen_weights = false;
  /// Throws `NotTraceable` where a call would otherwise run the original.
  bool strict = false;
  /// The most threads that one call uses; 0 follows `torch::get_num_threads()`.
  int threads = 0;
  /// How many plans are kept. Past it, the least recently used one goes.
  int max_plans = 64;
  /// Lets 3x3 convolutions use Winograd's method where it is faster. It rounds a little worse.
  bool winograd = true;
  /// With false, only a warm-up traces and compiles. A call that finds no plan falls back, and so never waits for one.
  bool compile_on_call = true;
  /// Promises that a C++ original reads only its inputs, weights and modes, and has no effect outside tensors. A
  /// compiled call then does not run its code. The promise is about that code, so a file does not keep it.
  bool assume_pure = false;
  /// Trades accuracy for speed. `precision_error` says how much.
  Precision precision = Precision::Full;
  /// The dotted names of modules or weights that `precision` leaves alone.
  std::vector<std::string> full_precision = {};
};

}  // namespace kiln
