#include "runtime/api/profile_calls.h"

#include <c10/core/GradMode.h>

#include <chrono>
#include <ostream>

#include "runtime/plan/profile.h"
#include "runtime/support/decimals.h"

namespace kiln {
namespace {

Profile repeat_for(const std::function<void()>& call, double seconds, std::int64_t fewest_calls) {
  const auto start = std::chrono::steady_clock::now();
  Profile total;
  while (total.calls < fewest_calls || total.seconds < seconds) {
    call();
    ++total.calls;
    total.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return total;
}

}  // namespace

Profile runtime::profile_calls(const std::function<void()>& call) {
  const c10::NoGradGuard no_grad;
  // This call may trace and compile, and so use up the warm-up's time.
  call();
  repeat_for(call, 0.05, 1);

  StepProfiler profiler;
  Profile profile = repeat_for(call, 0.25, 3);
  const auto calls = static_cast<double>(profile.calls);
  profile.seconds /= calls;
  for (const StepTime& step : profiler.steps()) {
    const double runs_per_call = static_cast<double>(step.calls) / calls;
    profile.steps.push_back({step.label, step.generated, step.seconds / calls, step.flops * runs_per_call});
  }
  return profile;
}

double Profile::generated_share() const {
  double generated = 0;
  for (const Step& step : steps) generated += step.generated ? step.seconds : 0;
  return seconds > 0 ? generated / seconds : 0;
}

std::ostream& operator<<(std::ostream& stream, const Profile& profile) {
  stream << runtime::with_decimals(profile.seconds * 1e6, 1) << " us a call, the mean of "
         << std::to_string(profile.calls) << "; " << runtime::with_decimals(100 * profile.generated_share(), 1)
         << "% of it in generated code\n";
  if (profile.steps.empty()) return stream << "No step of a plan ran; explain() gives the reasons for falling back.\n";
  std::vector<runtime::StepTime> rows;
  rows.reserve(profile.steps.size());
  for (const Profile::Step& step : profile.steps) {
    rows.push_back({{.label = step.ops, .generated = step.generated, .flops = step.flops}, 1, step.seconds});
  }
  return stream << runtime::to_text(rows);
}

}  // namespace kiln
