#include "compiler/decompose/storages.h"

#include "compiler/ir/internal_error.h"

namespace kiln::decompose {

using ir::Value;

Storages::Storages(ir::Graph& graph, const ir::Recording& recording, const Geometry& geometry,
                   const std::vector<bool>& foldable, const std::vector<ir::Encoding>& encodings)
    : graph_(graph),
      recording_(recording),
      geometry_(geometry),
      contents_(recording.storages.size()),
      foldable_(foldable),
      mentions_(count_mentions(recording)) {
  for (ir::StorageId id = 0; id < std::ssize(recording.storages); ++id) {
    const ir::ValueId anchor = recording.storages[id].anchor;
    if (anchor < 0) continue;
    ir::DType dtype = recording.values[anchor].dtype;
    if (geometry.storage_bytes[id] % size_of(dtype) != 0) dtype = ir::DType::UInt8;
    contents_[id] = make(graph, {ir::Source{id, foldable[id], encodings[id]}, dtype, flat_shape(id, dtype), {}});
  }
}

ir::Sizes Storages::flat_shape(ir::StorageId id, ir::DType dtype) const {
  return {geometry_.storage_bytes[id] / size_of(dtype)};
}

Value Storages::contents(ir::StorageId id) const {
  const std::optional<Value>& contents = contents_[id];
  if (!contents) throw ir::InternalError("a storage is used before it is made");
  return *contents;
}

Value Storages::contents_as(ir::StorageId id, ir::DType dtype) const {
  const Value held = contents(id);
  if (held.dtype() == dtype) return held;
  return make(graph_, {ir::Reinterpret{}, dtype, flat_shape(id, dtype), {storable(held).id()}});
}

bool Storages::is_plain(ir::ValueId id) const {
  const ir::ObservedValue& value = recording_.values[id];
  return has_kernels(widened(value.dtype)) && !value.conjugated && !value.negated &&
         count_of(geometry_.values[id].sizes) != 0 &&
         geometry_.storage_bytes[value.storage] % size_of(value.dtype) == 0;
}

Value Storages::read(ir::ValueId id) const {
  const ir::ObservedValue& value = recording_.values[id];
  return view(contents_as(value.storage, value.dtype), geometry_.values[id]);
}

void Storages::write(ir::ValueId id, Value value) {
  const ir::ObservedValue& target = recording_.values[id];
  const ir::Sizes flat = flat_shape(target.storage, target.dtype);
  const ir::Dims order = geometry_.values[id].dimension_order();
  const ir::Placement in_memory_order = geometry_.values[id].permuted(order);
  value = permute(value, order);
  if (in_memory_order.is_row_major() && value.count() == flat[0]) {
    contents_[target.storage] = value;
  } else if (!exists(target.storage)) {
    contents_[target.storage] = make(graph_, {ir::Assemble{{in_memory_order}}, target.dtype, flat, {value.id()}});
  } else {
    contents_[target.storage] = scatter(contents(target.storage), flat, {in_memory_order}, value);
  }
}

void Storages::copy_out_parts_of(ir::StorageId id) {
  const ir::NodeId whole = graph_.under_views(contents(id).id());
  for (std::optional<Value>& other : contents_) {
    if (other && graph_.under_views(other->id()) == whole && is_small_beside(other->node(), graph_[whole]))
      other = stored(*other);
  }
}

}  // namespace kiln::decompose
