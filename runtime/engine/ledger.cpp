#include "runtime/engine/ledger.h"

#include <algorithm>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

bool add_once(std::vector<std::string>& reasons, const std::string& reason) {
  // A reason may quote a size or a name that differs on every call.
  constexpr std::size_t kMostReasons = 32;
  if (reasons.size() == kMostReasons || std::ranges::find(reasons, reason) != reasons.end()) return false;
  reasons.push_back(reason);
  return true;
}

}  // namespace

void Ledger::count_plan(const OpCounts& ops) {
  const auto lock = support::brief_lock(this);
  ++rest_.compilations;
  for (const auto& [op, count] : ops.generated) rest_.jit_ops[op] += count;
  for (const auto& [op, count] : ops.aten) rest_.aten_ops[op] += count;
}

bool Ledger::add_reason(const std::string& reason) {
  const auto lock = support::brief_lock(this);
  return add_once(rest_.fallback_reasons, reason);
}

void Ledger::count_followed_call(const std::string& reason) {
  followed_calls_.increment();
  const std::size_t hash = std::hash<std::string>()(reason);
  if (last_follow_reason_ == hash) return;
  last_follow_reason_ = hash;
  const auto lock = support::brief_lock(this);
  add_once(rest_.follow_reasons, reason);
}

void Ledger::note_aten_ops(std::span<const c10::FunctionSchema* const> ops) {
  if (ops.empty()) return;
  std::map<std::string, std::int64_t> counts;
  for (const c10::FunctionSchema* op : ops) ++counts[op->name()];
  const auto lock = support::brief_lock(this);
  for (const auto& [op, count] : counts) rest_.aten_ops[op] = std::max(rest_.aten_ops[op], count);
}

Report Ledger::report() const {
  const auto lock = support::brief_lock(this);
  Report report = rest_;
  report.traces = traces_;
  report.followed_calls = followed_calls_.total();
  report.compiled_calls = compiled_calls_.total() + report.followed_calls;
  report.compiled_backward_passes = backward_passes_.total();
  report.fallback_calls = fallback_calls_;
  report.compile_seconds = times_->by_name();
  return report;
}

}  // namespace kiln::runtime
