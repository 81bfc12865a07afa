#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <span>
#include <vector>

#include "runtime/engine/entry.h"
#include "runtime/support/published.h"
#include "serialize/state.h"

namespace kiln::runtime {

/// A wrapper's entries and the table of parameters and buffers that they refer to. Readers take a version, which never
/// changes, and hold no lock while they use it.
class Store {
 public:
  using Table = std::vector<serialize::TableEntry>;
  struct Version {
    /// Entries made against one table are added under no other. A reset makes a new one too.
    std::shared_ptr<const Table> table;
    std::vector<EntryPtr> entries;
  };
  using VersionPtr = std::shared_ptr<const Version>;

  Store(const serialize::State& state, bool has_original, const std::shared_ptr<const HostGuard>& loaded_guard);

  [[nodiscard]] VersionPtr current() const { return current_.load(); }

  /// Adds `entry`, recorded under `table`, in place of `replaced` if that is given, and keeps within
  /// `Options::max_plans`. The version that it returns may be the last to hold a host's guard, so the caller drops it
  /// where the host allows.
  [[nodiscard]] VersionPtr add(const EntryPtr& entry, const Table* table, const Entry* replaced = nullptr);

  /// Adds an entry that holds no tensor in place of `replaced`.
  void replace(std::span<const Entry* const> replaced, const EntryPtr& entry);

  /// As `Engine::bind` and `Engine::reset`.
  void bind(Table table);
  void reset();

  /// Fills in the state's tensors and traces.
  void export_to(serialize::State& state) const;

 private:
  VersionPtr update(c10::function_ref<void(Version&)> change);
  void make_room(std::vector<EntryPtr>& entries) const;

  bool has_original_;
  std::size_t capacity_;
  Published<Version> current_;
};

}  // namespace kiln::runtime
