#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/signature.h"
#include "serialize/allowlist.h"

namespace kiln::runtime {
namespace {

using TracePtr = std::shared_ptr<const ir::GuardedTrace>;

bool is_for_inference(const TracePtr& guarded) {
  return guarded->signature.training.empty() || !guarded->signature.training.front();
}

/// Whether `other` serves the same signature and goes another way than `guarded` at one of its value guards.
bool is_other_side(const ir::GuardedTrace& guarded, const ir::GuardedTrace& other) {
  return ir::identical(guarded.signature, other.signature) && ir::part_at_value_guard(guarded.trace, other.trace);
}

}  // namespace

std::vector<std::string> save_warnings(const serialize::State& state) {
  std::vector<std::string> warnings;
  if (std::ranges::none_of(state.traces, is_for_inference)) {
    warnings.push_back(
        "The saved " + state.name +
        " holds no inference trace, so it will not run in eval mode without its original. Call it once in "
        "eval mode before saving, or pass example_inputs to kiln.compile (in C++, call warm_up).");
  }
  for (const TracePtr& guarded : state.traces) {
    const auto guard = std::ranges::find_if(guarded->trace.nodes, ir::is_value_guard);
    if (guard == guarded->trace.nodes.end() ||
        std::ranges::any_of(state.traces, [&](const TracePtr& other) { return is_other_side(*guarded, *other); })) {
      continue;
    }
    warnings.push_back("The saved " + state.name + " depends on tensor values (" + guard->op +
                       "), and holds only one side of that value guard for " + describe(*guarded) +
                       ". Without its original, a call that goes the other way raises InputMismatch. Make such a call "
                       "before saving.");
    break;
  }
  for (const std::string& op : serialize::ops_off_default_allowlist(state)) {
    warnings.push_back("The saved " + state.name + " calls " + op +
                       ", which is not on kiln's allowlist. A program that loads its traces must call allow_op first.");
  }
  return warnings;
}

}  // namespace kiln::runtime
