#include "compiler/lower/parallel_steps.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <set>

namespace kiln::lower {
namespace {

constexpr std::size_t kMostMerged = 4;

struct Footprint {
  std::set<BufferId> written;
  std::set<BufferId> read;
};

/// Nothing for a step that is not just products.
std::optional<Footprint> footprint_of(const ComputeStep& step) {
  if (step.is_strip || step.condition >= 0 || step.flops == 0) return std::nullopt;
  Footprint footprint;
  for (const auto& part : step.parts) {
    const auto* call = std::get_if<KernelCall>(&part);
    if (call == nullptr) return std::nullopt;
    for (const auto& argument : call->arguments)
      (&argument == call->arguments.data() ? footprint.written : footprint.read).insert(argument.buffer);
  }
  return footprint;
}

bool meet(const std::set<BufferId>& a, const std::set<BufferId>& b) {
  return std::ranges::any_of(a, [&](BufferId buffer) { return b.contains(buffer); });
}

bool are_parallel_products(const ComputeStep& first, const ComputeStep& second) {
  const auto a = footprint_of(first);
  const auto b = footprint_of(second);
  return a && b && meet(a->read, b->read) && !meet(a->written, b->read) && !meet(a->read, b->written) &&
         !meet(a->written, b->written);
}

}  // namespace

void append(ComputeStep& step, ComputeStep more) {
  if (more.cycles > step.cycles) step.work = more.work;
  std::ranges::move(more.parts, std::back_inserter(step.parts));
  step.cycles += more.cycles;
  step.flops += more.flops;
  step.origins.insert(step.origins.end(), more.origins.begin(), more.origins.end());
  std::ranges::sort(step.origins);
  step.origins.erase(std::ranges::unique(step.origins).begin(), step.origins.end());
}

void merge_parallel_products(Program& program) {
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    auto* last = steps.empty() ? nullptr : std::get_if<ComputeStep>(&steps.back());
    auto* next = std::get_if<ComputeStep>(&step);
    const bool is_final = &step + program.final_steps >= program.steps.data() + program.steps.size();
    if (last != nullptr && next != nullptr && !is_final && last->parts.size() < kMostMerged &&
        are_parallel_products(*last, *next)) {
      append(*last, std::move(*next));
    } else {
      steps.push_back(std::move(step));
    }
  }
  program.steps = std::move(steps);
}

}  // namespace kiln::lower
