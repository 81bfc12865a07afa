#include "runtime/engine/ledger.h"

#include <algorithm>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

void Ledger::count_plan(const OpCounts& ops) {
  const auto lock = support::brief_lock(this);
  ++rest_.compilations;
  for (const auto& [op, count] : ops.generated) rest_.jit_ops[op] += count;
  for (const auto& [op, count] : ops.aten) rest_.aten_ops[op] += count;
}

bool Ledger::add_reason(const std::string& reason) {
  // A reason may quote a size or a name that differs on every call.
  constexpr std::size_t kMostReasons = 32;
  const auto lock = support::brief_lock(this);
  std::vector<std::string>& reasons = rest_.fallback_reasons;
  if (reasons.size() == kMostReasons || std::ranges::find(reasons, reason) != reasons.end()) return false;
  reasons.push_back(reason);
  return true;
}

Report Ledger::report() const {
  const auto lock = support::brief_lock(this);
  Report report = rest_;
  report.traces = traces_;
  report.compiled_calls = compiled_calls_.total();
  report.fallback_calls = fallback_calls_;
  report.compile_seconds = times_->by_name();
  return report;
}

}  // namespace kiln::runtime
