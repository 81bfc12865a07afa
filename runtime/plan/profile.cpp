#include "runtime/plan/profile.h"

#include <utility>

#include "runtime/support/decimals.h"

namespace kiln::runtime {
namespace {

thread_local StepProfiler* current_profiler = nullptr;

}  // namespace

StepProfiler::StepProfiler() : outer_(std::exchange(current_profiler, this)) {}

StepProfiler::~StepProfiler() { current_profiler = outer_; }

StepProfiler* StepProfiler::current() { return current_profiler; }

void StepProfiler::add(const StepInfo& step, double seconds) {
  const auto [place, is_new] = places_.try_emplace(&step, steps_.size());
  if (is_new) steps_.push_back({step});
  ++steps_[place->second].calls;
  steps_[place->second].seconds += seconds;
}

std::string to_text(const std::vector<StepTime>& steps) {
  double total = 0;
  for (const StepTime& step : steps) total += step.seconds;
  std::string text = "        us   share  GFLOP/s  step\n";
  for (const StepTime& step : steps) {
    const double seconds = step.seconds / static_cast<double>(step.calls);
    text += with_decimals(seconds * 1e6, 1, 10) + with_decimals(100 * step.seconds / total, 1, 7) + "%";
    text += step.flops > 0 ? with_decimals(step.flops / seconds / 1e9, 1, 9) : std::string(9, ' ');
    text += (step.generated ? "  " : "  ATen: ") + step.label + "\n";
  }
  return text;
}

}  // namespace kiln::runtime
