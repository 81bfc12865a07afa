#include "runtime/engine/like_refusals.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "compiler/ir/identical.h"

namespace kiln::runtime {
namespace {

constexpr std::size_t kEnoughRefusals = 6;
/// More than one or two changes to the model leave behind, such as the removal of a hook.
constexpr std::size_t kEnoughOutdated = 3 * kEnoughRefusals;
constexpr std::uint64_t kCallsBeforeFirstRetry = 1024;

/// A flag or a string may choose another path through the model, where a number seldom does.
bool is_switch(const ir::Tree& argument) {
  return argument.kind == ir::Tree::Kind::Constant && !std::holds_alternative<double>(argument.constant.value) &&
         !std::holds_alternative<std::int64_t>(argument.constant.value);
}

bool is_like(const Entry& entry, Call& call) {
  const ir::Signature& signature = entry.trace.guarded->signature;
  return entry.guards.grad_enabled == c10::GradMode::is_enabled() && signature.training == call.training() &&
         std::ranges::equal(signature.arguments.children, call.arguments().children, [](const auto& a, const auto& b) {
           return (!is_switch(a) && !is_switch(b)) || ir::identical(a, b);
         });
}

/// None where a plan serves such calls too, since the sizes or numbers then decide.
std::vector<const Entry*> refusals_like(Call& call, const Store::Version& version) {
  std::vector<const Entry*> refusals;
  for (const EntryPtr& entry : version.entries) {
    if (!is_like(*entry, call)) continue;
    if (entry->planned()) return {};
    if (entry->is_refused()) refusals.push_back(entry.get());
  }
  return refusals;
}

}  // namespace

std::optional<Fallback> learn_from_like_refusals(Call& call, const Store::Version& version, Candidates& candidates) {
  const std::vector<const Entry*> refusals = refusals_like(call, version);
  const Entry* past_pause = nullptr;
  decltype(candidates.outdated) outdated;
  for (const Entry* entry : refusals) {
    if (const auto* pause = std::get_if<Pause>(&entry->service)) {
      if (!pause->follows_refusals) continue;
      if (entry->usage->fallbacks++ < pause->calls) return pause->fallback;
      past_pause = entry;
    } else if (!entry->is_current()) {
      if (!TraceBudget::has_repaid_its_trace(*entry)) outdated.push_back(entry);
    } else if (refusals.size() >= kEnoughRefusals) {
      // Ever more seldom, a call is traced all the same, in case other sizes fare better.
      const auto served = static_cast<std::uint64_t>(++entry->usage->fallbacks);
      if (served >= kCallsBeforeFirstRetry && std::has_single_bit(served)) return std::nullopt;
      return *entry->fallback();
    }
  }
  if (outdated.size() >= (past_pause != nullptr ? 1 : kEnoughOutdated)) {
    candidates.outdated = outdated;
    candidates.past_pause = past_pause;
  }
  return std::nullopt;
}

}  // namespace kiln::runtime
