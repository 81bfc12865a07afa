#include "runtime/plan/holders.h"

#include <torch/csrc/autograd/variable.h>

#include <map>

#include "runtime/support/fork_safety.h"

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

/// For each tensor, how often each of kiln's references to it is listed. Guarded by `support::brief_lock` on itself.
auto& own_references() {
  // Never destroyed: a wrapper with static lifetime may outlive it otherwise.
  static auto* const listed = new std::unordered_map<const c10::TensorImpl*, std::map<const at::Tensor*, int>>;
  return *listed;
}

/// How many references to a capture are known to be no DLPack view's.
std::int64_t explained_references(const at::Tensor& capture) {
  // Autograd and C++ modules refer to a tensor any number of times. Python's modules refer only to its Python object,
  // and Python lends no tensor that requires gradients.
  const c10::TensorImpl* tensor = capture.unsafeGetTensorImpl();
  if (capture.requires_grad() || tensor->pyobj_slot()->load_pyobj() == nullptr) return INT32_MAX;
  const auto lock = support::brief_lock(&own_references());
  const auto listed = own_references().find(tensor);
  return listed == own_references().end() ? 0 : std::ssize(listed->second);
}

}  // namespace

OwnReferences::OwnReferences(std::vector<const at::Tensor*> references) : references_(std::move(references)) {
  const auto lock = support::brief_lock(&own_references());
  for (const at::Tensor* reference : references_) ++own_references()[reference->unsafeGetTensorImpl()][reference];
}

OwnReferences::~OwnReferences() {
  const auto lock = support::brief_lock(&own_references());
  for (const at::Tensor* reference : references_) {
    const auto listed = own_references().find(reference->unsafeGetTensorImpl());
    if (--listed->second[reference] == 0) listed->second.erase(reference);
    if (listed->second.empty()) own_references().erase(listed);
  }
}

Holders::Holders(std::span<const at::Tensor> captures, std::span<const c10::TensorImpl* const> plain) {
  // A DLPack view refers to the very tensor that it was taken from, so each one's references must be explained too.
  std::unordered_map<const c10::TensorImpl*, std::int64_t> explained;
  for (const c10::TensorImpl* tensor : plain) explained.try_emplace(tensor);
  for (const at::Tensor& capture : captures) explained[capture.unsafeGetTensorImpl()] = explained_references(capture);
  std::vector<const c10::TensorImpl*> bases;
  for (const auto& entry : explained) {
    if (const c10::TensorImpl* base = viewed_by(*entry.first)) bases.push_back(base);
  }
  for (const c10::TensorImpl* base : bases) ++explained[base];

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
