#include "runtime/plan/holders.h"

#include <torch/csrc/autograd/variable.h>

namespace kiln::runtime {
namespace {

/// The references to a tensor or a storage, without the one from its own Python object.
template <typename Impl>
std::int64_t references_to(const Impl& object) {
  const auto count = c10::raw::intrusive_ptr::use_count(const_cast<Impl*>(&object));
  return static_cast<std::int64_t>(count) - (object.pyobj_slot()->load_pyobj() != nullptr ? 1 : 0);
}

const c10::TensorImpl* viewed_by(const c10::TensorImpl& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(tensor.autograd_meta());
  if (meta == nullptr || !meta->is_view_) return nullptr;
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(*meta);
  return view.has_bw_view() ? view.get_backward_view().base_.unsafeGetTensorImpl() : nullptr;
}

}  // namespace

Holders::Holders(std::span<const at::Tensor> captures, std::span<const c10::TensorImpl* const> plain) {
  // A DLPack view refers to the very tensor that it was taken from, so each one's references must be explained too.
  std::unordered_map<const c10::TensorImpl*, std::int64_t> explained;
  for (const c10::TensorImpl* tensor : plain) explained.try_emplace(tensor);
  for (const at::Tensor& capture : captures) explained.try_emplace(capture.unsafeGetTensorImpl());
  std::vector<const c10::TensorImpl*> bases;
  for (const auto& entry : explained) {
    if (const c10::TensorImpl* base = viewed_by(*entry.first)) bases.push_back(base);
  }
  for (const c10::TensorImpl* base : bases) ++explained[base];
  // Modules and wrappers refer to a capture any number of times.
  for (const at::Tensor& capture : captures) explained[capture.unsafeGetTensorImpl()] = INT64_MAX;

  for (const auto& [tensor, references] : explained) {
    if (references_to(*tensor) <= references) ++known_[tensor->unsafe_storage().unsafeGetStorageImpl()];
  }
}

bool Holders::are_all_known(const c10::StorageImpl& storage) const {
  const auto known = known_.find(&storage);
  return known != known_.end() && references_to(storage) <= known->second;
}

TensorCensus& host_census() noexcept {
  static TensorCensus census = nullptr;
  return census;
}

}  // namespace kiln::runtime
