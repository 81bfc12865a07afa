#pragma once

#include <optional>
#include <vector>

#include "runtime/engine/store.h"

/// Lets sizes generalise by themselves. A *fitted* entry has a trace with formulas that were fitted to recordings. They
/// are a guess, so it serves only the sizes at which a recorded run has confirmed them.
namespace kiln::runtime {

/// The entries for calls that differ from one only in their sizes. They live as long as the version does.
class Relatives {
 public:
  Relatives() = default;
  Relatives(Call& call, const Store::Version& version);

  [[nodiscard]] bool any() const { return !entries_.empty(); }
  [[nodiscard]] bool has_fitted() const;
  /// Of the longest trace.
  [[nodiscard]] std::int64_t op_count() const;

  /// The host's guards that still hold, under one of which it may find the call to run.
  [[nodiscard]] std::vector<std::shared_ptr<const HostGuard>> guards() const;

  /// What a recorded run of the call comes to beside the relatives. At most one of the first two is set.
  struct Outcome {
    /// It serves the call's sizes from now on.
    const Entry* confirmed = nullptr;
    /// To be stored in place of the run's own entry, and of those that it has `absorbed`.
    std::optional<Entry> fitted;
    std::vector<const Entry*> absorbed;
  };
  /// `fresh` is planned, and has its recording.
  [[nodiscard]] Outcome take(const Entry& fresh, std::span<const at::Tensor> inputs) const;

 private:
  [[nodiscard]] Outcome fit(const Entry& fresh) const;

  c10::SmallVector<const Entry*, 8> entries_;
  /// An entry for the call's own sizes no longer holds.
  bool has_outdated_own_ = false;
};

/// How a recorded run differs from an earlier one in more than its sizes and its ops' integers, as a clause, or
/// nothing.
std::string departure(const BoundTrace& fresh, const BoundTrace& earlier);

}  // namespace kiln::runtime
