#include "runtime/record/value_table.h"

#include <malloc.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "runtime/record/eligibility.h"
#include "runtime/support/memory.h"

namespace kiln::record {
namespace {

using support::allocation_of;

std::int64_t byte_offset_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); }

/// A recording's notes lie between the blocks that the run frees. An aligned request needs a little more than such a
/// block, so `malloc` can neither merge nor reuse them, and the run would keep the pages of every tensor that it made.
void release_freed_pages(std::int64_t new_bytes, bool has_ended) {
  constexpr std::int64_t kBytesBetweenReleases = std::int64_t{32} << 20;
  thread_local std::int64_t made = 0;
  const std::int64_t releases = made / kBytesBetweenReleases;
  made += new_bytes;
  if (has_ended ? std::exchange(made, 0) >= kBytesBetweenReleases : made / kBytesBetweenReleases > releases)
    malloc_trim(0);
}

/// Storages joined into groups, each at a distance in bytes from its group's first member.
struct StorageGroups {
  std::vector<ir::StorageId> group;
  std::vector<std::int64_t> position;

  explicit StorageGroups(std::size_t count) : group(count), position(count, 0) {
    std::iota(group.begin(), group.end(), 0);
  }

  /// `second` starts `distance` bytes after `first`. The storage that starts lowest leads the group.
  void join(ir::StorageId first, ir::StorageId second, std::int64_t distance) {
    ir::StorageId leader = group[first];
    ir::StorageId follower = group[second];
    if (leader == follower) return;
    std::int64_t shift = position[first] + distance - position[second];
    if (shift < 0) {
      std::swap(leader, follower);
      shift = -shift;
    }
    for (std::size_t storage = 0; storage < group.size(); ++storage) {
      if (group[storage] != follower) continue;
      group[storage] = leader;
      position[storage] += shift;
    }
  }
};

}  // namespace

std::optional<ir::ValueId> ValueTable::find(const at::Tensor& tensor) const {
  const auto found = live_.find(tensor.unsafeGetTensorImpl());
  if (found == live_.end()) return std::nullopt;
  if (!describes(found->second.value, tensor)) throw Untraceable("it changes a tensor's memory or shape without an op");
  return found->second.value;
}

std::optional<ir::ValueId> ValueTable::find_twin(const at::Tensor& tensor) const {
  if (!watches(*allocation_of(tensor))) return std::nullopt;
  std::optional<ir::ValueId> twin;
  for (auto value = static_cast<ir::ValueId>(values_.size()); value-- > 0;) {
    if (!describes(value, tensor)) continue;
    if (twin && values_[*twin].storage != values_[value].storage) {
      throw Unsettled("it takes the .data of one of two tensors that share their memory");
    }
    if (!twin) twin = value;
  }
  return twin;
}

bool ValueTable::is_computed(const at::Tensor& tensor) const { return computed_.contains(allocation_of(tensor)); }

bool ValueTable::describes(ir::ValueId value, const at::Tensor& tensor) const {
  const ir::ObservedValue& known = values_[value];
  if (regions_[known.storage].allocation != allocation_of(tensor)) return false;
  const auto now = observe(tensor, known.storage);
  return now && now->dtype == known.dtype && now->layout == known.layout && now->conjugated == known.conjugated &&
         now->negated == known.negated;
}

std::optional<ir::ObservedValue> ValueTable::observe(const at::Tensor& tensor, ir::StorageId storage) const {
  const std::int64_t offset = tensor.numel() == 0 ? 0 : byte_offset_of(tensor) - regions_[storage].start;
  if (offset < 0 || offset % tensor.element_size() != 0) return std::nullopt;
  return ir::ObservedValue{static_cast<ir::DType>(tensor.scalar_type()),
                           {tensor.sizes().vec(), tensor.strides().vec(), offset / tensor.element_size()},
                           storage,
                           tensor.is_conj(),
                           tensor.is_neg()};
}

ir::StorageId ValueTable::add_storage(const at::Tensor& tensor, ir::ValueId anchor, std::int64_t start,
                                      std::int64_t bytes) {
  watch(tensor);
  storages_.push_back({anchor, bytes});
  regions_.push_back({allocation_of(tensor), start});
  return static_cast<ir::StorageId>(storages_.size() - 1);
}

ir::ValueId ValueTable::add_value(const at::Tensor& tensor, ir::StorageId storage) {
  auto observed = observe(tensor, storage);
  if (!observed || observed->layout.end() * tensor.element_size() > storages_[storage].bytes) {
    throw Untraceable("it makes a view that reaches outside an argument or a weight");
  }
  const auto value = static_cast<ir::ValueId>(values_.size());
  values_.push_back(std::move(*observed));
  live_.insert_or_assign(tensor.unsafeGetTensorImpl(), Live{WeakTensor(tensor.getIntrusivePtr()), value});
  return value;
}

ir::ValueId ValueTable::add_external(const at::Tensor& tensor) {
  if (const char* kind = unusual_external_kind(tensor)) throw Untraceable(std::string("it uses ") + kind);
  const auto anchor = static_cast<ir::ValueId>(values_.size());
  return add_value(tensor, add_storage(tensor, anchor, byte_offset_of(tensor), std::ssize(support::bytes_of(tensor))));
}

ir::ValueId ValueTable::add_result(const at::Tensor& tensor, std::span<const ir::ValueId> sources) {
  if (const char* kind = unusual_kind(tensor)) throw Untraceable(std::string("it makes ") + kind);
  const c10::StorageImpl* allocation = allocation_of(tensor);
  const auto bytes = static_cast<std::int64_t>(allocation->nbytes());
  if (const auto known = computed_.find(allocation); known != computed_.end()) {
    storages_[known->second].bytes = std::max(storages_[known->second].bytes, bytes);
    return add_value(tensor, known->second);
  }
  // An op that returns one of its arguments names the storage even where several share the allocation.
  if (const auto same = live_.find(tensor.unsafeGetTensorImpl()); same != live_.end()) {
    return add_value(tensor, values_[same->second.value].storage);
  }
  for (const ir::ValueId source : sources) {
    const ir::StorageId storage = values_[source].storage;
    if (regions_[storage].allocation == allocation) return add_value(tensor, storage);
  }
  if (watches(*allocation)) throw Untraceable("an op returns a weight that it was not given");
  const ir::StorageId storage = add_storage(tensor, -1, 0, bytes);
  computed_.emplace(allocation, storage);
  if (allocation->data() != nullptr) release_freed_pages(bytes, /*has_ended=*/false);
  return add_value(tensor, storage);
}

bool ValueTable::has_tripped(const at::Tensor& tensor) const {
  const Tripwire& tripwire = tripwires_.at(allocation_of(tensor));
  return tripwire.is_set() && !tripwire.is_intact(*allocation_of(tensor));
}

void ValueTable::rearm(const at::Tensor& tensor) {
  if (const auto found = tripwires_.find(allocation_of(tensor)); found != tripwires_.end()) {
    found->second.rearm(*allocation_of(tensor));
  }
}

void ValueTable::watch(const at::Tensor& tensor) {
  tripwires_.try_emplace(allocation_of(tensor), *allocation_of(tensor));
}

void ValueTable::export_to(ir::Recording& recording, std::span<const ir::ValueId> externals,
                           std::span<const ir::InputOverlap> overlaps) const {
  release_freed_pages(0, /*has_ended=*/true);
  StorageGroups groups(storages_.size());
  for (const ir::InputOverlap& pair : overlaps) {
    groups.join(values_[externals[pair.earlier_input]].storage, values_[externals[pair.input]].storage,
                pair.byte_distance);
  }

  std::vector<ir::StorageId> renumbered(storages_.size());
  for (ir::StorageId storage = 0; storage < std::ssize(storages_); ++storage) {
    if (groups.group[storage] != storage) continue;
    renumbered[storage] = static_cast<ir::StorageId>(recording.storages.size());
    recording.storages.push_back(storages_[storage]);
  }
  for (std::size_t storage = 0; storage < storages_.size(); ++storage) {
    std::int64_t& bytes = recording.storages[renumbered[groups.group[storage]]].bytes;
    bytes = std::max(bytes, groups.position[storage] + storages_[storage].bytes);
  }

  recording.values = values_;
  for (ir::ObservedValue& value : recording.values) {
    const std::int64_t shift = groups.position[value.storage];
    if (shift % ir::size_of(value.dtype) != 0)
      throw Untraceable("it writes to tensors that overlap by part of an element");
    value.layout.offset += shift / ir::size_of(value.dtype);
    value.storage = renumbered[groups.group[value.storage]];
  }
  recording.trace.value_count = static_cast<ir::ValueId>(values_.size());
}

}  // namespace kiln::record
