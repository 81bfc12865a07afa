#include "runtime/plan/instances.h"

#include <algorithm>
#include <utility>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

Instance::Instance(const compiler::Compilation& compiled, lower::Program program, const ir::Recording& recording,
                   const std::vector<Anchor>& anchors)
    : executable(std::move(program), compiled.main.kernels, recording, anchors, /*resident=*/false),
      delivery(recording, anchors, compiled.output_storages) {
  for (const ir::ValueId id : recording.trace.inputs) inputs.push_back(recording.values[id].layout);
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
  ir::SizeValues sizes(*compiled_.symbols, symbols);
  if (!sizes.are_served()) return nullptr;
  lower::Program program = specialize(compiled_.main.program, sizes);
  const ir::Recording recording = specialize(compiled_.general, compiled_.geometry, sizes, symbols);
  if (!sizes.are_served()) return nullptr;
  return std::make_shared<const Instance>(compiled_, std::move(program), recording, anchors_);
}

}  // namespace kiln::runtime
