#include "runtime/plan/aten_step.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/plan/tensors.h"

namespace kiln::runtime {
namespace {

bool lies_as_recorded(const at::Tensor& tensor, const ir::ObservedValue& value) {
  if (tensor.numel() == 0) return true;
  return lies_as(tensor, value.layout) && tensor.storage_offset() == value.layout.offset &&
         tensor.is_conj() == value.conjugated && tensor.is_neg() == value.negated;
}

/// A storage of the call's own in which `tensor` lies as recorded. That is usually the tensor's, but an op may choose
/// another layout than it did, or hand back memory that is held elsewhere too.
c10::Storage adopt(const at::Tensor& tensor, const ir::ObservedValue& value, std::int64_t bytes) {
  const c10::Storage& given = tensor.storage();
  const bool as_recorded = lies_as_recorded(tensor, value);
  // A composite op often returns a view of its own temporary, which then holds the storage too.
  const bool is_own = given.resizable() && tensor.use_count() == 1 && given.use_count() <= (tensor.is_view() ? 2U : 1U);
  if (as_recorded && is_own && std::cmp_greater_equal(given.nbytes(), bytes)) return given;
  c10::Storage copy = allocate_storage(bytes);
  if (!as_recorded) {
    tensor_in(copy, value).copy_(tensor);
  } else if (given.data() != nullptr && bytes > 0) {
    std::memcpy(copy.mutable_data(), given.data(), std::min(copy.nbytes(), given.nbytes()));
  }
  return copy;
}

}  // namespace

AtenStepRunner::AtenStepRunner(const lower::AtenStep& step, const SizedRecording& recording,
                               const std::vector<std::int32_t>& slots)
    : node_(step.node), call_(recording.call(step.node)) {
  std::map<ir::StorageId, std::size_t> region_of;
  const auto region = [&](ir::StorageId storage) {
    const auto [entry, is_new] = region_of.try_emplace(storage, regions_.size());
    if (is_new) regions_.push_back({.bytes = recording.bytes(storage)});
    return entry->second;
  };
  for (const auto& [storage, buffer] : step.operands) {
    Region& operand = regions_[region(storage)];
    operand.buffer = buffer;
    operand.is_operand = true;
  }
  for (const auto& [storage, buffer] : step.results) {
    Region& result = regions_[region(storage)];
    result.buffer = buffer;
    result.slot = slots[buffer];
  }
  const auto place = [&](ir::ValueId id) {
    Placed& placed = values_[id] = {recording.value(id)};
    placed.region = region(placed.value.storage);
  };
  const ir::TraceNode& node = recording.trace().nodes[step.node];
  for (const ir::NamedArgument& argument : node.arguments) ir::for_each_value(argument.value, place);
  for (const ir::Argument& result : node.results) ir::for_each_value(result, place);
  for (const lower::BufferId buffer : step.released) released_slots_.push_back(slots[buffer]);
}

bool AtenStepRunner::run(Frame& frame) const {
  for (const std::int32_t slot : released_slots_) frame.owners[slot] = {};
  c10::SmallVector<c10::Storage, 8> storages(regions_.size());
  for (std::size_t i = 0; i < regions_.size(); ++i) {
    if (regions_[i].is_operand) storages[i] = borrow_storage(frame.data[regions_[i].buffer], regions_[i].bytes);
  }

  // A tensor that was passed twice is one object again, since some ops look for that.
  c10::SmallVector<std::pair<ir::ValueId, at::Tensor>, 8> arguments;
  const auto read = [&](ir::ValueId id) {
    for (const auto& [known, tensor] : arguments) {
      if (known == id) return tensor;
    }
    const Placed& placed = values_.at(id);
    return arguments.emplace_back(id, tensor_in(storages[placed.region], placed.value)).second;
  };
  c10::SmallVector<std::pair<ir::ValueId, at::Tensor>, 4> results;
  if (!call_(read, [&](ir::ValueId id, at::Tensor tensor) { results.emplace_back(id, std::move(tensor)); }))
    return false;

  c10::SmallVector<c10::Storage, 8> returned = storages;
  for (const auto& [id, tensor] : results) {
    const auto& [value, index] = values_.at(id);
    const Region& region = regions_[index];
    if (tensor.sizes() != c10::IntArrayRef(value.layout.sizes) ||
        tensor.scalar_type() != static_cast<c10::ScalarType>(value.dtype)) {
      return false;
    }
    if (returned[index]) {
      // A view of an argument or of an earlier result.
      if (!tensor.storage().is_alias_of(returned[index]) || !lies_as_recorded(tensor, value)) return false;
    } else if (region.buffer >= 0) {
      frame.owners[region.slot] = adopt(tensor, value, region.bytes);
      frame.data[region.buffer] = static_cast<char*>(frame.owners[region.slot].mutable_data());
      returned[index] = tensor.storage();
    }
  }
  return true;
}

}  // namespace kiln::runtime
