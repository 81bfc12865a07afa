#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "runtime/autograd/derivation.h"
#include "runtime/plan/plan.h"
#include "runtime/support/account.h"
#include "runtime/support/published.h"

namespace kiln::runtime {

/// A joint recording's plan, at one set of sizes.
struct JointPlan {
  std::shared_ptr<const Plan> plan;
  std::vector<bool> seeded;
  ir::Shape symbols;
  std::vector<at::Tensor> captures;
  /// Of the sources, and then of the seeded outputs' gradients.
  std::vector<ir::ObservedValue> inputs;
  /// By source: whether the backward pass reads it.
  std::vector<bool> is_held;
  std::vector<std::size_t> differentiated;
  std::vector<bool> is_reached;
  std::shared_ptr<Account::Loan> loan;
};

/// What a program does with the results of traces that differ only in their sizes. A forward pass is compiled for the
/// backward pass that is expected, and any other is replayed op by op. Many threads may use it at once.
class BackwardHabits {
 public:
  /// A caller that `may_never_go_backward` has just left gradients enabled, until it shows otherwise.
  BackwardHabits(const Derivation& derivation, bool may_never_go_backward, std::function<void()> count_compiled);

  [[nodiscard]] bool expects_backward() const { return forwards_in_a_row_ < kMostForwardsInARow; }
  [[nodiscard]] std::size_t output_count() const { return output_count_; }
  /// By output: whether a gradient is expected for it.
  [[nodiscard]] std::shared_ptr<const std::vector<bool>> seeded() const { return seeded_.load(); }
  /// So many backward passes were replayed that eager would be faster.
  [[nodiscard]] bool keeps_replaying() const { return excess_replays_ >= kMostExcessReplays; }

  void note_forward();
  void note_compiled_backward();
  void note_replay(const std::vector<bool>& seeded);

 private:
  static constexpr int kMostForwardsInARow = 32;
  static constexpr int kMostExcessReplays = 16;

  std::size_t output_count_;
  bool may_never_go_backward_;
  std::function<void()> count_compiled_;
  Published<std::vector<bool>> seeded_;
  std::atomic<int> forwards_in_a_row_;
  std::atomic<int> excess_replays_ = 0;
};

/// A trace at one set of sizes, whose results need gradients.
struct Differentiable {
  /// As `with_sources_as_inputs` gives it.
  ir::Trace trace;
  std::shared_ptr<const Derivation> derivation;
  std::shared_ptr<BackwardHabits> habits;
  Published<JointPlan> joint;
  /// How many of its calls have had no joint plan.
  std::atomic<int> unplanned_calls = 0;
};

/// The latest few, by the integers that tell them apart. Many threads may use it at once.
class Differentiables {
 public:
  [[nodiscard]] std::shared_ptr<Differentiable> at(std::span<const std::int64_t> key,
                                                   c10::function_ref<std::shared_ptr<Differentiable>()> make);

 private:
  /// Guarded by `support::brief_lock` on this object.
  std::vector<std::pair<ir::Shape, std::shared_ptr<Differentiable>>> kept_;
};

}  // namespace kiln::runtime
