#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/engine/entry.h"
#include "runtime/engine/ledger.h"

namespace kiln::runtime {

/// Lets a wrapper and its sessions use each other's plans. It keeps none alive.
class PlanShelf {
 public:
  /// One that was built under another ledger, and that serves a planned entry on these inputs. Null if there is none.
  [[nodiscard]] std::shared_ptr<const Plan> find(const Entry& entry, std::span<const at::Tensor> inputs,
                                                 const Ledger& own) const;
  void add(const Entry& entry, const std::shared_ptr<Ledger>& builder);

  /// Held around the functions above. Threads that make their first call together then build one plan between them.
  std::mutex building;

 private:
  struct Item {
    std::weak_ptr<const Plan> plan;
    std::weak_ptr<Ledger> builder;
    std::shared_ptr<const ir::GuardedTrace> guarded;
    std::vector<ir::InputSpec> captures;
    std::vector<ir::InputOverlap> overlaps;
    std::uint64_t arrangement = 0;
  };
  std::vector<Item> items_;
};

/// What the engines of one wrapper share. It has an engine for each method.
struct Commons {
  std::shared_ptr<Ledger> ledger = std::make_shared<Ledger>();
  std::shared_ptr<PlanMemory> memory = make_plan_memory(ledger->times());
  std::shared_ptr<PlanShelf> shelf = std::make_shared<PlanShelf>();

  /// A session counts its own calls.
  [[nodiscard]] Commons for_session() const { return {std::make_shared<Ledger>(), memory, shelf}; }
};

}  // namespace kiln::runtime
