#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/engine/entry.h"
#include "runtime/plan/holders.h"
#include "runtime/support/published.h"

namespace kiln::runtime {

/// A wrapper's entries and the weights that they refer to. Readers take a version, which never
/// changes, and hold no lock while they use it.
class Store {
 public:
  struct Version {
    /// Entries made against one list of weights are added under no other. A reset makes a new list too.
    std::shared_ptr<const Weights> weights;
    std::vector<EntryPtr> entries;
    /// By the address of the weights and of each entry. They come last, so that they end before the tensors do.
    std::map<const void*, std::shared_ptr<const OwnReferences>> references;

    /// Each once, and none that is stale.
    [[nodiscard]] std::vector<BoundTrace> traces_to_save() const;
  };
  using VersionPtr = std::shared_ptr<const Version>;

  Store(Version first, std::size_t capacity);

  [[nodiscard]] VersionPtr current() const { return current_.load(); }

  /// Adds `entry`, recorded under `weights`, in place of `replaced` if that is given, and keeps within
  /// `Options::max_plans`. The version that it returns may be the last to hold a host's guard, so the caller drops it
  /// where the host allows.
  [[nodiscard]] VersionPtr add(const EntryPtr& entry, const Weights* weights, const Entry* replaced = nullptr);

  /// Adds an entry that holds no tensor in place of `replaced`.
  void replace(std::span<const Entry* const> replaced, const EntryPtr& entry);

  /// Drops the refusals of calls with this signature that never served one, now that a plan has.
  void drop_unused_refusals(const ir::Signature& signature);

  void remove(c10::function_ref<bool(const Entry&)> is_removed);

  /// As the engine's functions of these names.
  void bind(Weights weights);
  void replace_constants(const HostGuard& guard, c10::function_ref<at::Tensor(const at::Tensor&)> successor);
  void reset();

 private:
  VersionPtr update(c10::function_ref<void(Version&)> change);
  void make_room(std::vector<EntryPtr>& entries) const;

  std::size_t capacity_;
  Published<Version> current_;
};

}  // namespace kiln::runtime
