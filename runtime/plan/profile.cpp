#include "runtime/plan/profile.h"

#include <iomanip>
#include <sstream>
#include <utility>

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
  std::ostringstream text;
  text << "        us   share  GFLOP/s  step\n" << std::fixed << std::setprecision(1);
  for (const StepTime& step : steps) {
    const double seconds = step.seconds / static_cast<double>(step.calls);
    text << std::setw(10) << seconds * 1e6 << std::setw(7) << 100 * step.seconds / total << '%' << std::setw(9);
    if (step.flops > 0) {
      text << step.flops / seconds / 1e9;
    } else {
      text << "";
    }
    text << "  " << (step.generated ? "" : "ATen: ") << step.label << '\n';
  }
  return text.str();
}

}  // namespace kiln::runtime
