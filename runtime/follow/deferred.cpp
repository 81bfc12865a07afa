#include "runtime/follow/deferred.h"

#include <utility>

#include "runtime/follow/segment.h"

namespace kiln::follow {

Deferred::Deferred(c10::Storage storage, ir::DType dtype, const ir::Layout& layout, std::shared_ptr<Segment> segment,
                   Place place)
    : TensorImpl(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                 c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(dtype))),
      place(place),
      segment_(std::move(segment)) {
  set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
}

Deferred::Deferred(const at::Tensor& base, const ir::Layout& layout, std::shared_ptr<Segment> segment, Place place)
    : TensorImpl(VIEW, c10::Storage(storage_of(base)), base.key_set(), base.dtype()),
      place(place),
      segment_(std::move(segment)) {
  set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
}

void Deferred::demand() const {
  if (is_ready_.load(std::memory_order_acquire)) return;
  segment_->demand(place.cell);
  is_ready_.store(true, std::memory_order_release);
}

void Deferred::on_access() const {
  if (!is_ready_.load(std::memory_order_acquire) && !segment_->is_running_an_op_here()) demand();
}

bool Deferred::has_storage() const {
  on_access();
  return TensorImpl::has_storage();
}

const c10::Storage& Deferred::storage() const {
  on_access();
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::TensorImpl> Deferred::shallow_copy_and_detach(const c10::VariableVersion& version,
                                                                      bool allow_metadata_change) const {
  on_access();
  return TensorImpl::shallow_copy_and_detach(version, allow_metadata_change);
}

c10::intrusive_ptr<c10::TensorImpl> Deferred::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                      bool allow_metadata_change) const {
  on_access();
  return TensorImpl::shallow_copy_and_detach(std::move(version), allow_metadata_change);
}

void Deferred::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) {
  demand();
  TensorImpl::shallow_copy_from(other);
}

}  // namespace kiln::follow
