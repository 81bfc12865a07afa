#include "runtime/plan/bound_plan.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/record/eligibility.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

/// ATen's `copy_` may allocate.
void copy_elements(const at::Tensor& from, const char* source, const at::Tensor& to, char* target, std::int64_t dim) {
  const auto bytes = static_cast<std::int64_t>(from.itemsize());
  if (dim == from.dim()) return void(std::memcpy(target, source, bytes));
  if (dim + 1 == from.dim() && from.stride(dim) == 1 && to.stride(dim) == 1)
    return void(std::memcpy(target, source, bytes * from.size(dim)));
  for (std::int64_t i = 0; i < from.size(dim); ++i)
    copy_elements(from, source + i * from.stride(dim) * bytes, to, target + i * to.stride(dim) * bytes, dim + 1);
}

bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  const std::span<const std::byte> first = support::bytes_of(a);
  const std::span<const std::byte> second = support::bytes_of(b);
  return std::less()(first.data(), second.data() + second.size()) &&
         std::less()(second.data(), first.data() + first.size());
}

}  // namespace

BoundPlan::Place::Place(const at::Tensor& tensor)
    : tensor(tensor),
      data(tensor.const_data_ptr()),
      dtype(tensor.dtype()),
      sizes(tensor.sizes().vec()),
      strides(tensor.strides().vec()) {}

bool BoundPlan::Place::holds() const {
  return tensor.is_cpu() && tensor.const_data_ptr() == data && tensor.dtype() == dtype && tensor.sizes() == sizes &&
         tensor.strides() == strides;
}

BoundPlan::BoundPlan(std::shared_ptr<const Plan> plan, std::shared_ptr<const Instance> instance,
                     std::shared_ptr<const Folds::Values> folded, const CallArguments& call,
                     std::vector<at::Tensor> written)
    : plan_(std::move(plan)),
      instance_(std::move(instance)),
      folded_(std::move(folded)),
      inputs_(call.inputs.begin(), call.inputs.end()),
      captures_(call.captures.begin(), call.captures.end()),
      threads_(call.threads),
      written_(std::move(written)) {
  // Whoever watches their memory is told now, which takes a lock.
  for (const at::Tensor& tensor : written_) std::ignore = tensor.mutable_data_ptr();
  workspace_ = instance_->executable.make_workspace(call, folded_->data);
  results_ = instance_->delivery.results(call, workspace_.outputs);
  instance_->delivery.for_each_write(
      call, workspace_.outputs, [&](const at::Tensor& from, const at::Tensor& to) { copies_.push_back({from, to}); });
  for (const auto& tensors : {inputs_, captures_}) {
    for (const at::Tensor& tensor : tensors) places_.emplace_back(tensor);
  }
}

bool BoundPlan::deliver_to(std::span<const at::Tensor> outputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const at::Tensor& output = outputs[i];
    if (record::unusual_external_kind(output) != nullptr || at::has_internal_overlap(output) == at::MemOverlap::Yes ||
        results_[i].is_conj() || results_[i].is_neg() ||
        std::ranges::any_of(results_, [&](const at::Tensor& result) { return share_memory(result, output); }))
      return false;
    std::ignore = output.mutable_data_ptr();
    places_.emplace_back(output);
    copies_.push_back({results_[i], output});
    written_.push_back(output);
  }
  return true;
}

bool BoundPlan::run() {
  for (const at::Tensor& tensor : written_) std::ignore = tensor.mutable_data_ptr();
  if (!std::ranges::all_of(places_, &Place::holds) || !folded_->watches.unchanged(captures_, threads_) ||
      !instance_->executable.run_in(workspace_, call()))
    return false;
  for (const auto& [from, to] : copies_) {
    if (from.numel() != 0)
      copy_elements(from, static_cast<const char*>(from.const_data_ptr()), to,
                    static_cast<char*>(to.mutable_data_ptr()), 0);
  }
  for (const at::Tensor& tensor : written_) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

bool BoundPlan::is_real_time() const { return threads_ == 1 && folded_->watches.are_real_time(); }

}  // namespace kiln::runtime
