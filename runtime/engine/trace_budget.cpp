#include "runtime/engine/trace_budget.h"

#include <algorithm>

#include "runtime/sizes/describe.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

/// In nodes: it allows 32 unused plans of a small model, or 4 of a large one.
constexpr std::int64_t kCredit = 1024;
constexpr std::int64_t kMostExcessMisses = 8;

std::int64_t cost_of(const Entry& entry) {
  if (entry.needs_gradients()) return 0;
  return std::clamp<std::int64_t>(std::ssize(entry.trace.guarded->trace.nodes), kCredit / 32, kCredit / 4);
}

}  // namespace

void TraceBudget::borrow(const Entry& entry) {
  ++entries_made_;
  debt_ = std::min(debt_ + cost_of(entry), kCredit);
}

void TraceBudget::repay(const Entry& entry) { debt_ = std::max<std::int64_t>(debt_ - cost_of(entry), 0); }

void TraceBudget::forgive() {
  debt_ = 0;
  entries_made_ = 0;
}

std::uint64_t TraceBudget::excess_entries() const {
  constexpr std::uint64_t kRefills = 4;
  constexpr std::uint64_t kLeastMemory = 64;
  const std::uint64_t most = kRefills * std::max<std::uint64_t>(memory_, kLeastMemory);
  return std::max<std::uint64_t>(entries_made_, most) - most;
}

bool TraceBudget::admits(Call& call) {
  const std::uint64_t excess = excess_entries();
  if (debt_ < kCredit && excess == 0) return true;
  // The wait doubles with every few entries, so that a wrapper which keeps evicting plans comes to cost what eager
  // does.
  const auto doublings = static_cast<int>(std::min<std::uint64_t>(excess / 4, 6));
  return recall_or_note(turned_away_, signature_of(call)) && (excess == 0 || is_time_to_retry(doublings));
}

bool TraceBudget::had_second_chance(const ir::Signature& signature) {
  return recall_or_note(second_chances_, signature);
}

bool TraceBudget::recall_or_note(std::deque<std::size_t>& recent, const ir::Signature& signature) {
  const std::size_t hash = std::hash<std::string>()(describe(signature));
  const auto lock = support::brief_lock(this);
  if (std::erase(recent, hash) != 0) return true;
  recent.push_back(hash);
  if (recent.size() > memory_) recent.pop_front();
  return false;
}

bool TraceBudget::has_repaid_its_trace(const Entry& entry) {
  constexpr std::int64_t kFallbacksWorthATrace = 64;
  return entry.fallback() ? entry.usage->fallbacks >= kFallbacksWorthATrace : entry.usage->reused.load();
}

std::optional<Entry> TraceBudget::pause_after(std::span<const Entry* const> outdated, const Entry* past_pause) {
  constexpr std::size_t kMostPlans = 12;
  constexpr std::size_t kMostFallbacks = 6;
  constexpr std::int64_t kLongestPause = 1 << 16;
  if (outdated.empty()) return std::nullopt;
  Entry entry = outdated.back()->hollow();
  // A trace that leads to no plan gains nothing even where it lasts, so fewer are tried.
  const bool had_plan = entry.fallback() == nullptr;
  if (past_pause == nullptr && outdated.size() < (had_plan ? kMostPlans : kMostFallbacks)) return std::nullopt;
  const std::int64_t first_pause = had_plan ? 64 : 1024;
  entry.service = Pause{
      had_plan ? Fallback::untraceable("its attributes or the shapes of its weights change between calls")
               : *entry.fallback(),
      past_pause != nullptr ? std::min(4 * std::get<Pause>(past_pause->service).calls, kLongestPause) : first_pause,
      !had_plan};
  entry.guards.host.reset();
  entry.usage = std::make_shared<Entry::Usage>();
  return entry;
}

bool TraceBudget::is_time_to_retry(int doublings) {
  constexpr std::uint64_t kPeriod = 64;
  return ++retries_asked_ % (kPeriod << doublings) == 0;
}

// An update that two threads lose between them does no harm.
void TraceBudget::note_guards_held() {
  if (const std::int64_t misses = excess_misses_; misses > 0) excess_misses_ = misses - 1;
}

void TraceBudget::note_guards_missed() {
  if (const std::int64_t misses = excess_misses_; misses < kMostExcessMisses) excess_misses_ = misses + 1;
}

bool TraceBudget::guards_keep_missing() const { return excess_misses_ >= kMostExcessMisses; }

}  // namespace kiln::runtime
