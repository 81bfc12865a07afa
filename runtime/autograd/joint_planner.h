#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/autograd/differentiable.h"
#include "runtime/autograd/joint.h"
#include "runtime/sizes/formulas.h"

namespace kiln::runtime {

/// Builds the joint plans of one wrapper. Many threads may use it at once.
///
/// Once a trace has come at a few sizes, it fits formulas to their joint recordings and builds one plan for all. That
/// serves a new size after a recording that computes nothing has confirmed it.
class JointPlanner {
 public:
  struct Counters {
    std::function<void(const OpCounts&)> plan;
    /// It may be called after the planner is gone.
    std::function<void()> backward;
  };
  struct Found {
    std::shared_ptr<const JointPlan> plan;
    /// Why there will never be one, as a clause. Without either, there may be one later.
    std::string refusal;
  };
  /// `ForAllSizes` is as `IfItPays`, for a caller that knows that its sizes vary.
  enum class Leave : std::uint8_t { None, ForAllSizes, IfItPays, AtAnyCost };

  JointPlanner(const Options& options, std::shared_ptr<PlanMemory> memory, Account& account, Counters counters);

  /// Shared by all traces with the same digest.
  [[nodiscard]] std::shared_ptr<BackwardHabits> habits_of(const Derivation& derivation, bool may_never_go_backward);

  /// Null unless the subject has one for the backward pass that is expected.
  [[nodiscard]] static std::shared_ptr<const JointPlan> ready_plan(const Differentiable& subject);
  /// Call it without the host's lock. It throws `GuardMissed` where the sources' values steer the trace elsewhere.
  [[nodiscard]] Found plan_for(Differentiable& subject, std::span<const at::Tensor> sources, Leave leave);

  [[nodiscard]] Leave usual_leave() const;
  void reset();

 private:
  /// Joint recordings that differ only in their integers.
  struct Lineage {
    std::vector<bool> seeded;
    ir::Trace open;
    std::vector<ir::Shape> runs;
    struct Fitted {
      Formulas formulas;
      ir::Recording example;
      std::shared_ptr<const JointPlan> plan;
    };
    std::vector<Fitted> fitted;
  };
  struct Family {
    std::weak_ptr<BackwardHabits> habits;
    std::vector<Lineage> lineages;
    std::string refusal;
  };

  static std::shared_ptr<const JointPlan> confirmed(const Family& family, const Differentiable& subject,
                                                    std::span<const at::Tensor> sources,
                                                    const std::vector<bool>& seeded);
  Found record_and_build(Family& family, const Differentiable& subject, std::span<const at::Tensor> sources,
                         const std::vector<bool>& seeded, bool only_if_fitted);

  Options options_;
  std::shared_ptr<PlanMemory> memory_;
  Account* account_;
  Counters counters_;
  /// Held while planning. It guards what a family holds but for its habits.
  std::mutex building_;
  /// Guarded by `support::brief_lock` on this object.
  std::map<std::uint64_t, std::shared_ptr<Family>> families_;
  std::int64_t plans_built_ = 0;
};

}  // namespace kiln::runtime
