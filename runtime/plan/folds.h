#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/plan/executable.h"
#include "runtime/plan/precision.h"
#include "runtime/plan/weight_watches.h"
#include "runtime/support/published.h"

namespace kiln::runtime {

/// A value that was computed from weights, such as a packed matrix, with a watch on each.
struct FoldedValue {
  std::vector<WeightWatch> watches;
  c10::Storage storage;
};

struct PlanMemory {
  std::shared_ptr<PhaseTimes> times;
  ArenaPool arenas;
  ArenaPool tapes;
  SparedWeights spared;
  /// By what they were computed from and how. Guarded by `support::brief_lock` on this object.
  std::unordered_map<std::string, std::weak_ptr<const FoldedValue>> folds;
};

/// Keeps one plan's folded values in step with the weights.
class Folds {
 public:
  struct Values {
    Values(const CallArguments& call, std::span<const std::size_t> positions, bool frozen, const Values* earlier)
        : watches(call.captures, positions, frozen, earlier != nullptr ? &earlier->watches : nullptr) {}

    std::vector<std::shared_ptr<const FoldedValue>> folded;
    std::vector<char*> data;
    /// One for each weight, however many folds read it. While they hold, so do those of each folded value.
    WeightWatches watches;
  };

  Folds(std::shared_ptr<PlanMemory> memory, bool frozen_weights)
      : memory_(std::move(memory)), frozen_weights_(frozen_weights) {}

  /// Adds the next fold: `executable` computes `graph`.
  void add(const ir::Graph& graph, Executable executable, const std::vector<Anchor>& anchors);

  /// The values for the call's weights, computed again where those have changed. Gives null, and sets `result`, where
  /// that fails.
  [[nodiscard]] std::shared_ptr<const Values> current(const CallArguments& call, PlanResult& result) const;

 private:
  struct Fold {
    Executable executable;
    /// The weights that it reads, as indices of `positions_`.
    std::vector<std::size_t> weights;
    /// The same in every plan that computes the same from its weights; empty where that cannot be told.
    std::string recipe;
    /// The positions, among the captures, of the weights that it may take to fit a lossless encoding.
    std::vector<std::pair<std::size_t, ir::Encoding>> lossless;
  };

  /// In these two, `watches` have just held.
  [[nodiscard]] bool is_fresh(const FoldedValue& value, const Fold& fold, const CallArguments& call,
                              const WeightWatches& watches) const;
  [[nodiscard]] std::shared_ptr<const FoldedValue> find_or_compute(const Fold& fold, const CallArguments& call,
                                                                   const WeightWatches& watches,
                                                                   PlanResult& result) const;

  std::shared_ptr<PlanMemory> memory_;
  bool frozen_weights_;
  std::vector<Fold> folds_;
  /// Among the captures, of each weight that a fold reads.
  std::vector<std::size_t> positions_;
  std::unique_ptr<Published<Values>> values_ = std::make_unique<Published<Values>>();
};

}  // namespace kiln::runtime
