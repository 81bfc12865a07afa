#include "runtime/plan/instances.h"

#include <algorithm>
#include <utility>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

InstancePattern::InstancePattern(const compiler::Compilation& compiled, const ir::Recording& recording,
                                 std::vector<Anchor> anchors)
    : anchors(std::move(anchors)),
      blueprint(std::make_shared<const Blueprint>(compiled.main.program, compiled.main.kernels, recording.trace)),
      delivery(compiled, recording, this->anchors) {}

Instance::Instance(const InstancePattern& pattern, lower::Program program, const SizedRecording& recording)
    : executable(std::move(program), pattern.blueprint, recording, pattern.anchors, /*resident=*/false),
      delivery(pattern.delivery.with_sizes(recording)) {
  inputs.reserve(recording.trace().inputs.size());
  for (const ir::ValueId id : recording.trace().inputs) inputs.push_back(recording.value(id).layout);
}

Instances::Instances(compiler::Compilation compiled, std::vector<Anchor> anchors)
    : compiled_(std::move(compiled)),
      pattern_(compiled_, compiled_.general, std::move(anchors)),
      fixed_calls_(resolve_fixed_calls(compiled_)) {
  // The labels have been made of them, and every instance would copy them.
  for_each_compute_step(compiled_.main.program, [](lower::ComputeStep& step) { step.origins.clear(); });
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
  // Any of these formulas may overflow.
  if (!sizes.are_served()) return nullptr;
  const SizedRecording recording(compiled_, fixed_calls_, symbols, sizes);
  auto instance = std::make_shared<const Instance>(pattern_, std::move(program), recording);
  return sizes.are_served() ? instance : nullptr;
}

}  // namespace kiln::runtime
