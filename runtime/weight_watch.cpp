#include "runtime/weight_watch.h"

#include <optional>

#include "compiler/trace/memory.h"
#include "compiler/trace/tripwire.h"
#include "runtime/mappings.h"

namespace kiln::runtime {
namespace {

/// Whether something other than a tensor may write to the memory: another process, or the array that it came from.
bool has_other_writers(c10::StorageImpl& storage) {
  if (trace::is_foreign(storage)) return !is_privately_mapped(storage);
  // `numpy()` pins the storages that it lends. Those from `torch.load` are pinned too, but have no allocator.
  return !storage.resizable() && storage.allocator() != nullptr;
}

}  // namespace

struct WeightWatch::Snapshot {
  Snapshot(c10::StorageImpl& storage, std::int64_t first_element)
      : tripwire(storage), allocation(&storage), data(storage.data()), offset(first_element) {}

  trace::Tripwire tripwire;
  const c10::StorageImpl* allocation;
  const void* data;
  std::int64_t offset;
  std::optional<std::uint64_t> checksum;
};

WeightWatch::WeightWatch(const at::Tensor& tensor, bool frozen) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  auto snapshot = std::make_shared<Snapshot>(storage, tensor.storage_offset());
  if (!snapshot->tripwire.is_set() || (!frozen && has_other_writers(storage))) {
    snapshot->checksum = trace::checksum(trace::bytes_of(tensor));
  }
  snapshot_ = std::move(snapshot);
}

bool WeightWatch::unchanged(const at::Tensor& tensor) const {
  const Snapshot& then = *snapshot_;
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (storage != then.allocation || storage->data() != then.data || tensor.storage_offset() != then.offset)
    return false;
  if (then.checksum) return *then.checksum == trace::checksum(trace::bytes_of(tensor));
  return then.tripwire.is_intact(*storage);
}

}  // namespace kiln::runtime
