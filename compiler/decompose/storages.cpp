#include "compiler/decompose/storages.h"

#include "compiler/ir/internal_error.h"

namespace kiln::decompose {

using ir::Value;

Storages::Storages(ir::Graph& graph, const ir::Recording& recording, const std::vector<bool>& foldable)
    : graph_(graph), recording_(recording), contents_(recording.storages.size()) {
  for (ir::StorageId id = 0; id < std::ssize(recording.storages); ++id) {
    const ir::ValueId anchor = recording.storages[id].anchor;
    if (anchor < 0) continue;
    ir::DType dtype = recording.values[anchor].dtype;
    if (recording.storages[id].bytes % size_of(dtype) != 0) dtype = ir::DType::UInt8;
    contents_[id] = make(graph, {ir::Source{id, foldable[id]}, dtype, flat_shape(id, dtype), {}});
  }
}

ir::Shape Storages::flat_shape(ir::StorageId id, ir::DType dtype) const {
  return {recording_.storages[id].bytes / size_of(dtype)};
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
  return has_kernels(value.dtype) && !value.conjugated && !value.negated && ir::element_count(value.layout.sizes) > 0 &&
         recording_.storages[value.storage].bytes % size_of(value.dtype) == 0;
}

Value Storages::read(ir::ValueId id) const {
  const ir::ObservedValue& value = recording_.values[id];
  return view(contents_as(value.storage, value.dtype), value.layout);
}

void Storages::write(ir::ValueId id, Value value) {
  const ir::ObservedValue& target = recording_.values[id];
  const ir::Shape flat = flat_shape(target.storage, target.dtype);
  const ir::Shape order = target.layout.dimension_order();
  const ir::Layout in_memory_order = target.layout.permuted(order);
  value = permute(value, order);
  if (in_memory_order.is_row_major() && value.count() == flat[0]) {
    contents_[target.storage] = value;
  } else if (!exists(target.storage)) {
    contents_[target.storage] = make(graph_, {ir::Assemble{{in_memory_order}}, target.dtype, flat, {value.id()}});
  } else {
    const Value before = storable(contents(target.storage));
    contents_[target.storage] =
        make(graph_, {ir::Update{in_memory_order}, target.dtype, flat, {before.id(), value.id()}});
  }
}

}  // namespace kiln::decompose
