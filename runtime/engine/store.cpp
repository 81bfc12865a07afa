#include "runtime/engine/store.h"

#include <kiln/error.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/ir/identical.h"
#include "runtime/engine/signature.h"

namespace kiln::runtime {
namespace {

using Kind = serialize::TableEntry::Kind;
using Service = Entry::Service;

bool same_rows(const Store::Table& a, const Store::Table& b) {
  return std::ranges::equal(a, b, [](const serialize::TableEntry& x, const serialize::TableEntry& y) {
    return x.tensor.is_same(y.tensor) && x.kind == y.kind && x.name == y.name;
  });
}

/// For each row of `before`, the row of `after` with its name. Nothing where the names differ.
std::optional<std::vector<std::int32_t>> rows_by_name(const Store::Table& before, const Store::Table& after) {
  if (before.size() != after.size()) return std::nullopt;
  std::unordered_map<std::string_view, std::int32_t> row_named;
  for (std::int32_t row = 0; row < std::ssize(after); ++row) row_named.emplace(after[row].name, row);
  std::vector<std::int32_t> moved;
  for (const serialize::TableEntry& row : before) {
    const auto found = row_named.find(row.name);
    if (found == row_named.end()) return std::nullopt;
    moved.push_back(found->second);
  }
  return moved;
}

bool same_ties(const Store::Table& before, const Store::Table& after, const std::vector<std::int32_t>& moved) {
  std::vector<at::Tensor> old_tensors;
  std::vector<at::Tensor> new_tensors;
  for (std::size_t row = 0; row < before.size(); ++row) {
    old_tensors.push_back(before[row].tensor);
    new_tensors.push_back(after[moved[row]].tensor);
  }
  return number_inputs(old_tensors) == number_inputs(new_tensors);
}

EntryPtr rebound(const Entry& entry, const Store::Table& table, const std::vector<std::int32_t>& moved) {
  auto copy = std::make_shared<Entry>(entry);
  for (std::size_t i = 0; i < copy->rows.size(); ++i) {
    if (copy->rows[i] < 0) continue;
    copy->rows[i] = moved[copy->rows[i]];
    copy->captures[i] = table[copy->rows[i]].tensor;
  }
  return copy;
}

/// Whether `fresh` answers the calls that `loaded` did.
bool supersedes(const Entry& fresh, const Entry& loaded) {
  const ir::GuardedTrace& now = *fresh.guarded;
  const ir::GuardedTrace& then = *loaded.guarded;
  return !fresh.has_symbols() && !loaded.has_symbols() && ir::identical(now.signature, then.signature) &&
         (fresh.grad_enabled == then.differentiable || now.differentiable) &&
         !ir::part_at_value_guard(now.trace, then.trace);
}

/// Gives each constant a row after the table's own, once however many traces capture it.
class ConstantRows {
 public:
  explicit ConstantRows(Store::Table& table) : table_(&table) {
    for (const serialize::TableEntry& row : table) names_.insert(row.name);
  }

  ir::TensorId row_of(const at::Tensor& constant) {
    const auto [known, is_new] = rows_.try_emplace(constant.unsafeGetTensorImpl(), std::ssize(*table_));
    if (is_new) {
      std::string name = "constant" + std::to_string(rows_.size() - 1);
      while (names_.contains(name)) name.insert(0, "_");
      table_->push_back({Kind::Constant, std::move(name), constant});
    }
    return known->second;
  }

 private:
  Store::Table* table_;
  std::unordered_set<std::string> names_;
  std::unordered_map<const c10::TensorImpl*, ir::TensorId> rows_;
};

}  // namespace

Store::Store(const serialize::State& state, bool has_original, const std::shared_ptr<const HostGuard>& loaded_guard)
    : has_original_(has_original), capacity_(state.options.max_plans) {
  auto table = std::make_shared<Table>();
  std::vector<std::int32_t> row_in_table;
  for (const serialize::TableEntry& row : state.tensors) {
    row_in_table.push_back(row.kind == Kind::Constant ? -1 : static_cast<std::int32_t>(table->size()));
    if (row.kind != Kind::Constant) table->push_back(row);
  }
  Version version{std::move(table), {}};
  for (const auto& guarded : state.traces) {
    Entry entry{.service = Service::Loaded, .guarded = guarded, .is_saved = true, .guard = loaded_guard};
    for (const ir::Capture& capture : guarded->trace.captures) {
      entry.add_capture(state.tensors[capture.tensor].tensor);
      entry.rows.push_back(row_in_table[capture.tensor]);
    }
    version.entries.push_back(std::make_shared<const Entry>(std::move(entry)));
  }
  current_.replace(nullptr, std::make_shared<const Version>(std::move(version)));
}

Store::VersionPtr Store::update(c10::function_ref<void(Version&)> change) {
  while (true) {
    VersionPtr before = current();
    auto after = std::make_shared<Version>(*before);
    change(*after);
    if (current_.replace(before, std::move(after))) return before;
  }
}

Store::VersionPtr Store::add(const EntryPtr& entry, const Table* table, const Entry* replaced) {
  return update([&](Version& version) {
    if (version.table.get() != table && (entry->service != Service::Refused || !entry->captures.empty())) return;
    for (EntryPtr& old : version.entries) {
      if (old->is_retired() && !old->captures.empty()) old = std::make_shared<const Entry>(old->hollow());
    }
    const auto place = std::ranges::find(version.entries, replaced, &EntryPtr::get);
    if (place != version.entries.end()) {
      *place = entry;
    } else if (replaced == nullptr) {
      std::erase_if(version.entries, [&](const EntryPtr& old) {
        return has_original_ && old->service == Service::Loaded && supersedes(*entry, *old);
      });
      version.entries.push_back(entry);
    }
    make_room(version.entries);
  });
}

void Store::replace(std::span<const Entry* const> replaced, const EntryPtr& entry) {
  update([&](Version& version) {
    const auto is_replaced = [&](const EntryPtr& old) { return std::ranges::count(replaced, old.get()) != 0; };
    if (std::erase_if(version.entries, is_replaced) != 0) version.entries.push_back(entry);
  });
}

void Store::make_room(std::vector<EntryPtr>& entries) const {
  const auto takes_room = [](const EntryPtr& entry) {
    return entry->service != Service::Loaded && (!entry->is_pinned || entry->plan || entry->has_symbols());
  };
  if (std::cmp_less_equal(std::ranges::count_if(entries, takes_room), capacity_)) return;
  const auto oldest = std::ranges::min_element(entries, {}, [&](const EntryPtr& entry) {
    return takes_room(entry) ? entry->usage->last_call.load() : UINT64_MAX;
  });
  if ((*oldest)->is_pinned && !(*oldest)->has_symbols()) {
    auto without_plan = std::make_shared<Entry>(**oldest);
    without_plan->plan.reset();
    *oldest = std::move(without_plan);
  } else {
    entries.erase(oldest);
  }
}

void Store::bind(Table table) {
  if (same_rows(*current()->table, table)) return;
  const auto after = std::make_shared<const Table>(std::move(table));
  update([&](Version& version) {
    const auto moved = rows_by_name(*version.table, *after);
    if (!moved && !has_original_) {
      throw Error(
          "A model that was loaded without its original runs from its traces, so its parameters and buffers can be "
          "replaced but not added, removed or renamed.");
    }
    if (moved && (!has_original_ || same_ties(*version.table, *after, *moved))) {
      std::erase_if(version.entries,
                    [](const EntryPtr& entry) { return entry->is_retired() && !entry->captures.empty(); });
      for (EntryPtr& entry : version.entries) entry = rebound(*entry, *after, *moved);
    } else {
      version.entries.clear();
    }
    version.table = after;
  });
}

void Store::reset() {
  update([&](Version& version) {
    version.table = std::make_shared<const Table>(*version.table);
    std::erase_if(version.entries,
                  [&](const EntryPtr& entry) { return has_original_ || entry->service != Service::Loaded; });
  });
}

void Store::export_to(serialize::State& state) const {
  const VersionPtr version = current();
  state.tensors = *version->table;
  ConstantRows constants(state.tensors);
  std::vector<const Entry*> exported;
  for (const EntryPtr& entry : version->entries) {
    // Without an original nothing could replace a trace, so only weights that it cannot run on make it stale.
    const bool is_stale = has_original_ ? !entry->is_current() : !entry->captures_keep_their_shapes();
    const auto says_the_same = [&](const Entry* other) { return entry->has_trace_of(*other); };
    if (!entry->is_saved || is_stale || std::ranges::any_of(exported, says_the_same)) continue;
    exported.push_back(entry.get());
    auto guarded = std::make_shared<ir::GuardedTrace>(*entry->guarded);
    for (std::size_t i = 0; i < entry->rows.size(); ++i) {
      guarded->trace.captures[i].tensor = entry->rows[i] >= 0 ? entry->rows[i] : constants.row_of(entry->captures[i]);
    }
    state.traces.push_back(std::move(guarded));
  }
}

}  // namespace kiln::runtime
