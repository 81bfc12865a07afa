// The part of the engine that serves calls whose results need gradients.

#include "runtime/engine/engine.h"
#include "runtime/plan/interpreter.h"

namespace kiln::runtime {

std::optional<Outcome> Engine::try_training(const Entry& entry, Call& call, const Store::VersionPtr& version) {
  const BackwardHabits& habits = *entry.planned()->gradients->habits;
  if (habits.keeps_replaying() && !options().strict)
    return fall_back(call, *version, Fallback::for_other_backward_passes());
  touch(entry);
  JointPlanner::Found found;
  try {
    found = planner_.joint_plan(entry, call, joint_planner_.usual_leave());
  } catch (const GuardMissed&) {
    return std::nullopt;
  }
  if (!found.refusal.empty()) return fall_back(call, *version, Fallback::for_lack_of_backward(found.refusal));
  if (!found.plan)
    return fall_back(call, *version,
                     options().compile_on_call ? Fallback::for_unrepaid_backward() : Fallback::for_lack_of_warm_up());
  return outcome_of(planner_.run(entry, call, std::move(found.plan)), entry, call, version, /*is_stored=*/true);
}

}  // namespace kiln::runtime
