#pragma once

namespace kiln {

/// How a model is compiled and run. Options are saved with it.
struct Options {
  /// Promises that weights kiln cannot watch, such as those in shared memory, do not change behind its back.
  bool frozen_weights = false;
  /// Throws `NotTraceable` where a call would otherwise run the original.
  bool strict = false;
  /// The most threads that one call uses; 0 follows `torch::get_num_threads()`.
  int threads = 0;
  /// How many plans are kept. Past it, the least recently used one goes.
  int max_plans = 64;
};

}  // namespace kiln
