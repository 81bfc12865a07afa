#include "runtime/plan/instances.h"

#include <algorithm>
#include <utility>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

Instance Blueprint::instance(lower::Program program, const ir::Recording& recording) const {
  Instance result{{std::move(program), code, recording, anchors, /*resident=*/false},
                  {recording, anchors, output_storages}};
  for (const ir::ValueId id : recording.trace.inputs) result.inputs.push_back(recording.values[id].layout);
  return result;
}

std::shared_ptr<const Instance> Instances::at(std::span<const std::int64_t> symbols) const {
  constexpr std::size_t kMostKept = 64;
  {
    const auto lock = support::brief_lock(this);
    const auto known =
        std::ranges::find_if(kept_, [&](const Kept& kept) { return std::ranges::equal(kept.symbols, symbols); });
    if (known != kept_.end()) {
      std::rotate(kept_.begin(), known, known + 1);
      return kept_.front().instance;
    }
  }
  std::shared_ptr<const Instance> made = make(symbols);
  Kept evicted;
  const auto lock = support::brief_lock(this);
  if (kept_.size() == kMostKept) {
    evicted = std::move(kept_.back());
    kept_.pop_back();
  }
  kept_.insert(kept_.begin(), {{symbols.begin(), symbols.end()}, made});
  return made;
}

std::shared_ptr<const Instance> Instances::make(std::span<const std::int64_t> symbols) const {
  ir::SizeValues sizes(*blueprint_.symbols, symbols);
  if (!sizes.are_served()) return nullptr;
  lower::Program program = specialize(blueprint_.program, sizes);
  const ir::Recording recording = specialize(recording_, blueprint_.geometry, sizes, symbols);
  if (!sizes.are_served()) return nullptr;
  return std::make_shared<const Instance>(blueprint_.instance(std::move(program), recording));
}

}  // namespace kiln::runtime
