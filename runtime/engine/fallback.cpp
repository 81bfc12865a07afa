#include "runtime/engine/fallback.h"

#include "runtime/autograd/history.h"
#include "runtime/record/eligibility.h"

namespace kiln::runtime {

std::optional<Fallback> obstacle_to(const Call& call) {
  if (const char* mode = record::active_mode()) return Fallback{.reason = std::string("it is called under ") + mode};
  if (c10::GradMode::is_enabled() && is_autograd_observed()) return Fallback::for_observed_autograd();
  for (const at::Tensor& input : call.inputs()) {
    if (const char* kind = record::unusual_external_kind(input)) {
      return Fallback{.reason = std::string("it is given ") + kind};
    }
  }
  return std::nullopt;
}

}  // namespace kiln::runtime
