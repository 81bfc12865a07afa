#include "runtime/engine/commons.h"

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/sizes/specs.h"

namespace kiln::runtime {
namespace {

std::vector<ir::InputSpec> specs_of_captures(const Entry& entry) {
  std::vector<ir::InputSpec> specs(entry.trace.captures.size());
  std::ranges::transform(entry.trace.captures, specs.begin(), spec_of);
  return specs;
}

}  // namespace

std::shared_ptr<const Plan> PlanShelf::find(const Entry& entry, std::span<const at::Tensor> inputs,
                                            const Ledger& own) const {
  for (const Item& item : items_) {
    std::shared_ptr<const Plan> plan = item.plan.lock();
    if (plan && item.builder.lock().get() != &own && item.arrangement == entry.planned()->arrangement &&
        item.overlaps == entry.guards.overlaps && ir::identical(*item.guarded, *entry.trace.guarded) &&
        item.captures == specs_of_captures(entry) && plan->serves(inputs, entry.planned()->symbols)) {
      return plan;
    }
  }
  return nullptr;
}

void PlanShelf::add(const Entry& entry, const std::shared_ptr<Ledger>& builder) {
  std::erase_if(items_, [](const Item& item) { return item.plan.expired(); });
  items_.push_back({entry.planned()->plan, builder, entry.trace.guarded, specs_of_captures(entry),
                    entry.guards.overlaps, entry.planned()->arrangement});
}

}  // namespace kiln::runtime
