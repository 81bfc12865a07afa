#include "runtime/plan/holders.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

thread_local const ThreadsReferences* innermost_references = nullptr;

/// The references to a tensor or a storage, without the one from its own Python object and without this thread's.
template <typename Impl>
std::int64_t references_to(const Impl& object) {
  const auto count = c10::raw::intrusive_ptr::use_count(const_cast<Impl*>(&object));
  const std::int64_t threads = ThreadsReferences::to(&object);
  return static_cast<std::int64_t>(count) - (object.pyobj_slot()->load_pyobj() != nullptr ? 1 : 0) - threads;
}

const c10::TensorImpl* viewed_by(const c10::TensorImpl& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(tensor.autograd_meta());
  if (meta == nullptr || !meta->is_view_) return nullptr;
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(*meta);
  return view.has_bw_view() ? view.get_backward_view().base_.unsafeGetTensorImpl() : nullptr;
}

/// How many references kiln has to each tensor. Guarded by `support::brief_lock` on itself.
auto& own_references() {
  // Never destroyed: a wrapper with static lifetime may outlive it otherwise.
  static auto* const counts = new std::unordered_map<const c10::TensorImpl*, std::int64_t>;
  return *counts;
}

/// However many graphs lead to a weight, they share one node that refers to it.
bool has_gradient_accumulator(const at::TensorBase& tensor) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr) return false;
  const std::scoped_lock lock(meta->mutex_);
  return !meta->grad_accumulator_.expired();
}

/// How many references to a capture are known to be no DLPack view's.
std::int64_t explained_references(const at::TensorBase& capture) {
  // A C++ program copies a tensor's handle any number of times. Python's modules refer only to its Python object.
  const c10::TensorImpl* tensor = capture.unsafeGetTensorImpl();
  if (tensor->pyobj_slot()->load_pyobj() == nullptr) return INT32_MAX;
  const std::int64_t from_autograd = has_gradient_accumulator(capture) ? 1 : 0;
  const auto lock = support::brief_lock(&own_references());
  const auto own = own_references().find(tensor);
  return from_autograd + (own == own_references().end() ? 0 : own->second);
}

}  // namespace

OwnReferences::OwnReferences(std::span<const at::Tensor> tensors) : tensors_(tensors.size()) {
  std::ranges::transform(tensors, tensors_.begin(), &at::Tensor::unsafeGetTensorImpl);
  const auto lock = support::brief_lock(&own_references());
  for (const c10::TensorImpl* tensor : tensors_) ++own_references()[tensor];
}

OwnReferences::~OwnReferences() {
  const auto lock = support::brief_lock(&own_references());
  for (const c10::TensorImpl* tensor : tensors_) {
    const auto own = own_references().find(tensor);
    if (--own->second == 0) own_references().erase(own);
  }
}

ThreadsReferences::ThreadsReferences(c10::function_ref<std::int64_t(const void*)> count)
    : count_(count), outer_(std::exchange(innermost_references, this)) {}

ThreadsReferences::~ThreadsReferences() { innermost_references = outer_; }

std::int64_t ThreadsReferences::to(const void* object) {
  std::int64_t count = 0;
  for (const ThreadsReferences* one = innermost_references; one != nullptr; one = one->outer_)
    count += one->count_(object);
  return count;
}

Holders::Holders(std::span<const at::Tensor> captures, const Census& census) {
  // A DLPack view refers to the very tensor that it was taken from, so each one's references must be explained too.
  std::unordered_map<const c10::TensorImpl*, std::int64_t> explained;
  for (const c10::TensorImpl* tensor : census.plain) explained.try_emplace(tensor);
  for (const at::Tensor& capture : captures) explained[capture.unsafeGetTensorImpl()] = explained_references(capture);
  for (const at::Tensor& capture : captures) {
    if (capture.is_view()) explained[capture._base().unsafeGetTensorImpl()] = explained_references(capture._base());
  }
  for (const c10::TensorImpl* tensor : census.in_native_modules) ++explained[tensor];
  std::vector<const c10::TensorImpl*> bases;
  // NOLINTBEGIN(bugprone-nondeterministic-pointer-iteration-order): both loops only count.
  for (const auto& entry : explained) {
    if (const c10::TensorImpl* base = viewed_by(*entry.first)) bases.push_back(base);
  }
  for (const c10::TensorImpl* base : bases) ++explained[base];

  for (const auto& [tensor, references] : explained) {
    if (references_to(*tensor) <= references) ++known_[tensor->unsafe_storage().unsafeGetStorageImpl()];
  }
  // NOLINTEND(bugprone-nondeterministic-pointer-iteration-order)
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
