#include "runtime/engine/trace_budget.h"

#include <algorithm>

#include "runtime/engine/relatives.h"
#include "runtime/sizes/describe.h"

namespace kiln::runtime {
namespace {

using enum Account::Stake;

/// The first kinds of call are compiled whatever that costs.
constexpr std::int64_t kPromisedPlans = 4;
/// A program that makes each kind of call once and then saves must find them in its file. So many are traced whatever
/// that costs, and more while the debt is low.
constexpr std::int64_t kPromisedTraces = 16;
constexpr std::int64_t kMostExcessMisses = 8;

std::size_t hash_of(const ir::Signature& signature) { return std::hash<std::string>()(describe(signature)); }

std::size_t hash_of_sizes(const Call& call) {
  std::size_t hash = 0;
  for (const at::Tensor& input : call.inputs()) {
    for (const std::int64_t size : input.sizes()) hash = (hash + size) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

}  // namespace

void TraceBudget::forgive() {
  account_->forgive();
  traces_ = first_plans_ = unused_steps_ = 0;
}

bool TraceBudget::admits(Call& call, const Relatives& relatives) {
  // A step is recorded at eager's speed, while one that is followed has both passes compiled whatever changes.
  constexpr std::int64_t kMostUnusedSteps = 16;
  if (!call.is_training_step()) return admits_by_cost(call, relatives);
  // Its traces are not saved, so few are promised.
  if (unused_steps_ >= kMostUnusedSteps || (traces_ >= kPromisedPlans && !account_->allows(Recurring)) ||
      !admits_by_cost(call, relatives))
    return false;
  ++unused_steps_;
  return true;
}

bool TraceBudget::admits_by_cost(Call& call, const Relatives& relatives) {
  if (traces_ < kPromisedTraces || (traces_ < 2 * kPromisedTraces && account_->allows(AllSizes)) ||
      (traces_ < 8 * kPromisedTraces && account_->allows(Guess))) {
    return true;
  }
  if (relatives.has_fitted()) {
    // Confirming a size compiles nothing. It waits until following its calls has cost about as much.
    const std::int64_t calls = 4 + 120 / std::max<std::int64_t>(relatives.op_count(), 1);
    return turned_away_.has_come(hash_of_sizes(call), static_cast<std::uint32_t>(calls)) && account_->allows(AllSizes);
  }
  if (!relatives.any() && account_->allows(Guess)) return true;
  const std::size_t hash = relatives.any() ? hash_of_sizes(call) : hash_of(signature_of(call));
  return turned_away_.has_come(hash, 2) && account_->allows(Recurring);
}

bool TraceBudget::compiles_at_first_sight(const Entry& fresh, bool sizes_vary) {
  if (!sizes_vary && first_plans_++ < kPromisedPlans) return true;
  return account_->allows(Guess, std::ssize(fresh.trace.guarded->trace.nodes));
}

bool TraceBudget::compiles_when_it_recurs(const Entry& stored) const {
  return stored.is_pinned || account_->allows(stored.is_fitted() ? AllSizes : Recurring);
}

bool TraceBudget::had_second_chance(const ir::Signature& signature) {
  return second_chances_.has_come(hash_of(signature), 2);
}

bool TraceBudget::Memory::has_come(std::size_t hash, std::uint32_t times) {
  constexpr std::uint32_t kCountBits = 0xff;
  std::atomic<std::uint32_t>& place = places_.at((hash >> 48) % places_.size());
  const std::uint32_t mark = static_cast<std::uint32_t>(hash >> 16) & ~kCountBits;
  const std::uint32_t seen = place;
  const std::uint32_t count = 1 + ((seen & ~kCountBits) == mark ? seen & kCountBits : 0);
  place = count >= times ? 0 : mark | count;
  return count >= times;
}

bool TraceBudget::has_repaid_its_trace(const Entry& entry) {
  constexpr std::int64_t kFallbacksWorthATrace = 64;
  return entry.fallback() ? entry.usage->fallbacks >= kFallbacksWorthATrace : entry.usage->reused.load();
}

std::optional<Entry> TraceBudget::pause_after(std::span<const Entry* const> outdated, const Entry* past_pause) {
  constexpr std::size_t kMostPlans = 12;
  constexpr std::size_t kMostFallbacks = 6;
  constexpr std::size_t kMostSteps = 4;
  constexpr std::int64_t kLongestPause = 1 << 16;
  if (outdated.empty()) return std::nullopt;
  Entry entry = outdated.back()->hollow();
  // A trace that leads to no plan gains nothing even where it lasts, so fewer are tried.
  const bool had_plan = entry.fallback() == nullptr;
  const bool is_step = outdated.back()->planned() && outdated.back()->planned()->step;
  const std::size_t most = is_step ? kMostSteps : had_plan ? kMostPlans : kMostFallbacks;
  if (past_pause == nullptr && outdated.size() < most) return std::nullopt;
  const std::int64_t first_pause = had_plan && !is_step ? 64 : 1024;
  entry.service = Pause{
      had_plan ? Fallback::untraceable("its attributes or the shapes of its weights change between calls")
               : *entry.fallback(),
      past_pause != nullptr ? std::min(4 * std::get<Pause>(past_pause->service).calls, kLongestPause) : first_pause,
      !had_plan};
  entry.guards.host.reset();
  entry.usage = std::make_shared<Entry::Usage>();
  return entry;
}

bool TraceBudget::is_time_to_retry() {
  constexpr std::uint64_t kPeriod = 64;
  return ++retries_asked_ % kPeriod == 0;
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
