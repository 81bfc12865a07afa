#include "runtime/engine/store.h"

#include <kiln/error.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "compiler/ir/identical.h"
#include "runtime/sizes/specs.h"

namespace kiln::runtime {
namespace {

bool is_irreplaceable(const EntryPtr& entry) { return entry->is(Replayable::LoadedAlone); }

bool same_rows(const Weights& a, const Weights& b) {
  return std::ranges::equal(a, b, [](const Weight& x, const Weight& y) {
    return x.tensor.is_same(y.tensor) && x.kind == y.kind && x.name == y.name;
  });
}

/// For each row of `before`, the row of `after` with its name. Nothing where the names differ.
std::optional<std::vector<std::int32_t>> rows_by_name(const Weights& before, const Weights& after) {
  if (before.size() != after.size()) return std::nullopt;
  std::unordered_map<std::string_view, std::int32_t> row_named;
  for (std::int32_t row = 0; row < std::ssize(after); ++row) row_named.emplace(after[row].name, row);
  std::vector<std::int32_t> moved;
  for (const Weight& row : before) {
    const auto found = row_named.find(row.name);
    if (found == row_named.end()) return std::nullopt;
    moved.push_back(found->second);
  }
  return moved;
}

bool same_ties(const Weights& before, const Weights& after, const std::vector<std::int32_t>& moved) {
  std::vector<at::Tensor> old_tensors;
  std::vector<at::Tensor> new_tensors;
  for (std::size_t row = 0; row < before.size(); ++row) {
    old_tensors.push_back(before[row].tensor);
    new_tensors.push_back(after[moved[row]].tensor);
  }
  return number_inputs(old_tensors) == number_inputs(new_tensors);
}

EntryPtr rebound(const Entry& entry, const Weights& weights, const std::vector<std::int32_t>& moved) {
  auto copy = std::make_shared<Entry>(entry);
  for (std::size_t i = 0; i < copy->trace.rows.size(); ++i) {
    if (copy->trace.rows[i] == BoundTrace::kConstant) continue;
    copy->trace.rows[i] = moved[copy->trace.rows[i]];
    copy->trace.captures[i] = weights[copy->trace.rows[i]].tensor;
  }
  return copy;
}

/// Lets weight watching tell a version's references to a weight from a DLPack view's.
/// What it shares with the version that it was copied from keeps its listing, and so is counted once.
void list_references(Store::Version& version) {
  auto earlier = std::exchange(version.references, {});
  const auto is_listed = [&](const void* owner) { return version.references.insert(earlier.extract(owner)).inserted; };
  if (!is_listed(version.weights.get())) {
    std::vector<at::Tensor> tensors;
    for (const Weight& row : *version.weights) tensors.push_back(row.tensor);
    version.references[version.weights.get()] = std::make_shared<const OwnReferences>(tensors);
  }
  for (const EntryPtr& entry : version.entries) {
    if (is_listed(entry.get())) continue;
    version.references[entry.get()] = std::make_shared<const OwnReferences>(entry->trace.captures);
  }
}

/// Whether `fresh` answers the calls that `loaded` did.
bool supersedes(const Entry& fresh, const Entry& loaded) {
  const ir::GuardedTrace& now = *fresh.trace.guarded;
  const ir::GuardedTrace& then = *loaded.trace.guarded;
  return !fresh.trace.has_symbols() && !loaded.trace.has_symbols() && ir::identical(now.signature, then.signature) &&
         (fresh.guards.grad_enabled == then.differentiable || now.differentiable) &&
         !ir::part_at_value_guard(now.trace, then.trace);
}

}  // namespace

Store::Store(Version first, std::size_t capacity) : capacity_(capacity) {
  const auto version = std::make_shared<Version>(std::move(first));
  list_references(*version);
  current_.replace(nullptr, version);
}

Store::VersionPtr Store::update(c10::function_ref<void(Version&)> change) {
  while (true) {
    VersionPtr before = current();
    auto after = std::make_shared<Version>(*before);
    change(*after);
    list_references(*after);
    if (current_.replace(before, std::move(after))) return before;
  }
}

Store::VersionPtr Store::add(const EntryPtr& entry, const Weights* weights, const Entry* replaced) {
  return update([&](Version& version) {
    if (version.weights.get() != weights && (!entry->is_refused() || !entry->trace.captures.empty())) return;
    for (EntryPtr& old : version.entries) {
      if (old->is_retired() && !old->trace.captures.empty()) old = std::make_shared<const Entry>(old->hollow());
    }
    const auto place = std::ranges::find(version.entries, replaced, &EntryPtr::get);
    if (place != version.entries.end()) {
      *place = entry;
    } else if (replaced == nullptr) {
      std::erase_if(version.entries, [&](const EntryPtr& old) {
        return old->is_replayable() && !is_irreplaceable(old) && supersedes(*entry, *old);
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
    return !entry->is_replayable() && (!entry->is_pinned || entry->plan() || entry->trace.has_symbols());
  };
  if (std::cmp_less_equal(std::ranges::count_if(entries, takes_room), capacity_)) return;
  const auto oldest = std::ranges::min_element(entries, {}, [&](const EntryPtr& entry) {
    return takes_room(entry) ? entry->usage->last_call.load() : UINT64_MAX;
  });
  if ((*oldest)->is_pinned && !(*oldest)->trace.has_symbols()) {
    auto without_plan = std::make_shared<Entry>(**oldest);
    without_plan->planned()->plan.reset();
    *oldest = std::move(without_plan);
  } else {
    entries.erase(oldest);
  }
}

void Store::bind(Weights weights) {
  if (same_rows(*current()->weights, weights)) return;
  const auto after = std::make_shared<const Weights>(std::move(weights));
  update([&](Version& version) {
    const auto moved = rows_by_name(*version.weights, *after);
    const bool is_from_file = std::ranges::any_of(version.entries, is_irreplaceable);
    if (!moved && is_from_file) {
      throw Error(
          "A model that was loaded without its original runs from its traces, so its parameters and buffers can be "
          "replaced but not added, removed or renamed.");
    }
    if (moved && (is_from_file || same_ties(*version.weights, *after, *moved))) {
      std::erase_if(version.entries,
                    [](const EntryPtr& entry) { return entry->is_retired() && !entry->trace.captures.empty(); });
      for (EntryPtr& entry : version.entries) entry = rebound(*entry, *after, *moved);
    } else {
      version.entries.clear();
    }
    version.weights = after;
  });
}

void Store::replace_constants(const HostGuard& guard, c10::function_ref<at::Tensor(const at::Tensor&)> successor) {
  update([&](Version& version) {
    for (EntryPtr& entry : version.entries) {
      if (entry->guards.host.get() != &guard) continue;
      auto copy = std::make_shared<Entry>(*entry);
      for (std::size_t i = 0; i < copy->trace.rows.size(); ++i) {
        if (copy->trace.rows[i] == BoundTrace::kConstant) copy->trace.captures[i] = successor(copy->trace.captures[i]);
      }
      entry = std::move(copy);
    }
  });
}

void Store::drop_unused_refusals(const ir::Signature& signature) {
  const auto is_unused = [&](const EntryPtr& entry) {
    return entry->is_refused() && !entry->usage->reused && ir::identical(entry->trace.guarded->signature, signature);
  };
  if (std::ranges::none_of(current()->entries, is_unused)) return;
  update([&](Version& version) { std::erase_if(version.entries, is_unused); });
}

void Store::remove(c10::function_ref<bool(const Entry&)> is_removed) {
  update([&](Version& version) {
    std::erase_if(version.entries, [&](const EntryPtr& entry) { return is_removed(*entry); });
  });
}

void Store::reset() {
  update([&](Version& version) {
    version.weights = std::make_shared<const Weights>(*version.weights);
    std::erase_if(version.entries, std::not_fn(is_irreplaceable));
  });
}

std::vector<BoundTrace> Store::Version::traces_to_save() const {
  std::vector<BoundTrace> traces;
  for (const EntryPtr& entry : entries) {
    // Only weights that it cannot run on make a trace stale that nothing could replace.
    const bool is_stale = is_irreplaceable(entry) ? !entry->trace.captures_keep_their_shapes() : !entry->is_current();
    if (!entry->is_saved || is_stale) continue;
    BoundTrace trace = entry->trace_to_save();
    const auto says_the_same = [&](const BoundTrace& other) { return trace.says_the_same_as(other); };
    if (std::ranges::none_of(traces, says_the_same)) traces.push_back(std::move(trace));
  }
  return traces;
}

}  // namespace kiln::runtime
