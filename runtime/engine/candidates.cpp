#include "runtime/engine/candidates.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace kiln::runtime {
namespace {

bool may_write_as_recorded(const Entry& entry, std::span<const at::Tensor> inputs) {
  if (entry.guards.access.empty()) return true;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    // Eager refuses this write, and the source is left to say so.
    if (entry.guards.access[i] == record::Access::Write && inputs[i].is_inference() &&
        !c10::InferenceMode::is_enabled()) {
      return false;
    }
  }
  return record::written_overlaps(inputs, entry.trace.captures, entry.guards.access) == entry.guards.overlaps;
}

bool may_still_refuse(const Entry& entry) {
  return entry.usage->reused && entry.falls_back_for(Fallback::Kind::Untraceable) && entry.guards.host &&
         entry.guards.host->may_hold();
}

}  // namespace

Candidates::Candidates(Call& call, const Store::Version& version, bool glances) {
  for (const EntryPtr& entry : version.entries) {
    if (!entry->matches(call)) continue;
    if (const auto* pause = std::get_if<Pause>(&entry->service)) {
      (entry->usage->fallbacks < pause->calls ? unplanned : past_pause) = entry.get();
    } else if (!(glances && may_still_refuse(*entry)) && !entry->is_current()) {
      if (!TraceBudget::has_repaid_its_trace(*entry)) outdated.push_back(entry.get());
    } else if (entry->fallback() != nullptr) {
      unplanned = entry.get();
    } else if (entry->planned() && may_write_as_recorded(*entry, call.inputs())) {
      planned.push_back(entry.get());
    }
  }
  // Other threads move the times, so a sort could see an order that contradicts itself.
  const auto latest =
      std::ranges::max_element(planned, {}, [](const Entry* entry) { return entry->usage->last_call.load(); });
  if (latest != planned.end()) std::iter_swap(planned.begin(), latest);
}

}  // namespace kiln::runtime
