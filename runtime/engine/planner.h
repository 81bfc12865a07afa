#pragma once

#include <kiln/options.h>

#include <memory>
#include <span>

#include "runtime/autograd/joint_planner.h"
#include "runtime/engine/call.h"
#include "runtime/engine/commons.h"
#include "runtime/engine/entry.h"
#include "runtime/engine/store.h"

namespace kiln::runtime {

/// Builds and runs the plans of one wrapper.
class Planner {
 public:
  Planner(const Options& options, Store& store, const Commons& commons, Account& account, JointPlanner& joint_planner)
      : options_(options), store_(&store), commons_(&commons), account_(&account), joint_planner_(&joint_planner) {}

  /// Builds the plan that `entry` lacks, if any, and stores the entry, in place of `replaced` if that is given. `seen`
  /// is the version that the entry was made under: where another thread has stored its twin since, that plan is shared
  /// instead. An entry that cannot be compiled becomes a refusal, which is not stored where memory ran out.
  EntryPtr complete(Entry entry, Call& call, const Store::Version& seen, const Entry* replaced = nullptr);

  /// For an entry with gradients, at the call's sizes. Throws as `JointPlanner::plan_for` does.
  [[nodiscard]] JointPlanner::Found joint_plan(const Entry& entry, Call& call, JointPlanner::Leave leave) const;

  /// Runs `joint` if that is given, and otherwise the entry's own plan. An error inside it counts as `Faulted`, since
  /// only the source can tell what eager makes of it.
  [[nodiscard]] PlanResult run(const Entry& entry, Call& call, std::shared_ptr<const JointPlan> joint = nullptr) const;
  [[nodiscard]] std::unique_ptr<BoundPlan> bind(const Entry& entry, const Call& call) const;

  /// Gives the outputs of a run that changed nothing a history that replays the trace.
  void restore_history(const BoundTrace& trace, Gradients& gradients, const Call& call,
                       std::vector<at::Tensor>& outputs) const;

 private:
  /// False where the failure may pass.
  bool build(Entry& entry, std::span<const at::Tensor> inputs);

  Options options_;
  Store* store_;
  const Commons* commons_;
  Account* account_;
  JointPlanner* joint_planner_;
};

}  // namespace kiln::runtime
