#include "runtime/engine/habit.h"

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "runtime/engine/trace_budget.h"
#include "runtime/sizes/specs.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

std::vector<at::Tensor> copies_of(std::span<const at::Tensor> inputs) {
  std::vector<at::Tensor> copies;
  for (const std::size_t first : first_positions(number_inputs(inputs))) {
    copies.push_back(first < copies.size() ? copies[first] : inputs[first].detach().clone());
  }
  return copies;
}

}  // namespace

void Habit::note(const follow::Footprint& call, std::span<const at::Tensor> inputs) {
  const bool is_as_recorded = recorded_.is_repeated_by(call);
  if (is_as_recorded && !has_departed_) return;
  {
    const auto lock = support::brief_lock(this);
    const auto side = std::ranges::find(sides_, call.reads, &Side::reads);
    if (side != sides_.end()) {
      changes_in_a_row_ = side->ops == call.ops ? 0 : changes_in_a_row_ + 1;
      side->has_changed =
          !is_as_recorded && (side->has_changed || side->ops != call.ops || call.reads == recorded_.reads);
      side->ops = call.ops;
      return;
    }
    if (is_as_recorded || (call.reads != recorded_.reads && sides_.size() + 1 >= TraceBudget::kMostSides)) return;
  }
  Side side{call.reads, call.ops, call.reads == recorded_.reads, copies_of(inputs)};
  const auto lock = support::brief_lock(this);
  changes_in_a_row_ += side.has_changed ? 1 : 0;
  sides_.push_back(std::move(side));
  has_departed_ = true;
}

Habit::Departures Habit::departures() const {
  // A user may well try two or three settings, with one call for each.
  constexpr int kChangesByHand = 3;
  const auto lock = support::brief_lock(this);
  Departures departures{std::ranges::any_of(sides_, &Side::has_changed), changes_in_a_row_ > kChangesByHand};
  for (const Side& side : sides_) {
    if (!side.inputs.empty() && (side.has_changed || side.reads != recorded_.reads))
      departures.examples.push_back(side.inputs);
  }
  return departures;
}

void Habit::forget_examples() {
  std::vector<std::vector<at::Tensor>> forgotten;
  const auto lock = support::brief_lock(this);
  for (Side& side : sides_) {
    if (side.reads != recorded_.reads) forgotten.push_back(std::exchange(side.inputs, {}));
  }
}

}  // namespace kiln::runtime
