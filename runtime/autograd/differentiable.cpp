#include "runtime/autograd/differentiable.h"

#include <algorithm>
#include <utility>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

BackwardHabits::BackwardHabits(const Derivation& derivation, bool may_never_go_backward,
                               std::function<void()> count_compiled)
    : output_count_(derivation.outputs.size()),
      may_never_go_backward_(may_never_go_backward),
      count_compiled_(std::move(count_compiled)),
      forwards_in_a_row_(may_never_go_backward ? kMostForwardsInARow : 0) {
  // An output that leads to another, as logits do to their loss, is seldom given a gradient of its own.
  std::vector<bool> seeded(derivation.outputs.size());
  for (std::size_t i = 0; i < seeded.size(); ++i) seeded[i] = derivation.outputs[i].has_history;
  for (const Derivation::Output& output : derivation.outputs) {
    for (const std::size_t upstream : output.upstream) seeded[upstream] = false;
  }
  seeded_.replace(nullptr, std::make_shared<const std::vector<bool>>(std::move(seeded)));
}

void BackwardHabits::note_forward() {
  if (may_never_go_backward_ && expects_backward()) ++forwards_in_a_row_;
}

void BackwardHabits::note_compiled_backward() {
  forwards_in_a_row_ = 0;
  if (const int excess = excess_replays_; excess > 0) excess_replays_ = excess - 1;
  count_compiled_();
}

void BackwardHabits::note_replay(const std::vector<bool>& seeded) {
  // A replay loses about as much as so many compiled passes gain.
  constexpr int kWeightOfAReplay = 4;
  forwards_in_a_row_ = 0;
  if (!keeps_replaying()) excess_replays_ += kWeightOfAReplay;
  if (const auto known = seeded_.load(); *known != seeded)
    seeded_.replace(known, std::make_shared<const std::vector<bool>>(seeded));
}

std::shared_ptr<Differentiable> Differentiables::at(std::span<const std::int64_t> key,
                                                    c10::function_ref<std::shared_ptr<Differentiable>()> make) {
  constexpr std::size_t kMostKept = 256;
  {
    const auto lock = support::brief_lock(this);
    const auto known = std::ranges::find_if(kept_, [&](const auto& one) { return std::ranges::equal(one.first, key); });
    if (known != kept_.end()) {
      std::rotate(kept_.begin(), known, known + 1);
      return kept_.front().second;
    }
  }
  std::shared_ptr<Differentiable> made = make();
  std::shared_ptr<Differentiable> evicted;
  const auto lock = support::brief_lock(this);
  if (kept_.size() == kMostKept) {
    evicted = std::move(kept_.back().second);
    kept_.pop_back();
  }
  kept_.emplace(kept_.begin(), ir::Shape(key.begin(), key.end()), made);
  return made;
}

}  // namespace kiln::runtime
