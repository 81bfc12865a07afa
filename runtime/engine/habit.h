#pragma once

#include <ATen/core/TensorBody.h>

#include <atomic>
#include <span>
#include <vector>

#include "runtime/follow/footprint.h"

namespace kiln::runtime {

/// Compares the followed calls of one signature with the call whose trace is stored. No guard watches a C++ original,
/// so only this can tell that a file would no longer do what the model does. Many threads may use it at once.
class Habit {
 public:
  struct Departures {
    /// A call did something else although it read the same values from its tensors.
    bool model_changed = false;
    /// Each of the latest calls did, so the model changes itself, and one more run would change it again.
    bool keeps_changing = false;
    /// Inputs for each side of its value guards on which a call departed from the trace.
    std::vector<std::vector<at::Tensor>> examples;
  };

  explicit Habit(follow::Footprint recorded) : recorded_(std::move(recorded)) {}

  void note(const follow::Footprint& call, std::span<const at::Tensor> inputs);
  [[nodiscard]] Departures departures() const;
  /// The examples have been traced.
  void forget_examples();

 private:
  struct Side {
    std::uint64_t reads = 0;
    std::uint64_t ops = 0;
    bool has_changed = false;
    std::vector<at::Tensor> inputs;
  };

  follow::Footprint recorded_;
  std::atomic<bool> has_departed_ = false;
  /// These are guarded by `support::brief_lock` on this object.
  std::vector<Side> sides_;
  int changes_in_a_row_ = 0;
};

}  // namespace kiln::runtime
