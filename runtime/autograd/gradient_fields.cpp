#include "runtime/autograd/gradient_fields.h"

#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

#include "runtime/record/eligibility.h"

namespace kiln::runtime {
namespace {

bool has_any_hook(const at::Tensor& leaf) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  if (meta == nullptr) return false;
  // DistributedDataParallel keeps each accumulator alive, and hooks on to that.
  const auto accumulator = meta->grad_accumulator_.lock();
  return !meta->hooks_.empty() || meta->post_acc_grad_hooks_ ||
         (accumulator && (!accumulator->pre_hooks().empty() || !accumulator->post_hooks().empty()));
}

}  // namespace

GradientFields::GradientFields(std::span<const GradientField> fields, std::vector<at::Tensor>& outputs) {
  for (const at::Tensor& output : outputs) had_history_.push_back(output.requires_grad() && !output.is_leaf());
  for (const auto& [leaf, before] : fields) {
    const at::Tensor& after = leaf.grad();
    const Fate fate = after.is_same(before) ? Fate::Kept : after.defined() ? Fate::Replaced : Fate::Dropped;
    fields_.push_back({leaf, before.defined(), fate, before});
    if (fate == Fate::Replaced) outputs.push_back(after);
  }
}

void GradientFields::find_among(std::span<const at::Tensor> captures) {
  for (Field& field : fields_) {
    const auto capture = std::ranges::find_if(captures, [&](const at::Tensor& one) { return one.is_same(field.read); });
    if (capture == captures.end()) field.read.reset();
    if (capture != captures.end()) field.capture = capture - captures.begin();
  }
}

bool GradientFields::has_hooks() const { return std::ranges::any_of(fields_, has_any_hook, &Field::leaf); }

bool GradientFields::hold() const {
  return !has_hooks() && std::ranges::all_of(fields_, [](const Field& field) {
    const at::Tensor& gradient = field.leaf.grad();
    if (gradient.defined() != field.was_set) return false;
    return field.capture < 0 || (record::unusual_external_kind(gradient) == nullptr && !gradient.requires_grad() &&
                                 gradient.dtype() == field.read.dtype() && gradient.sizes() == field.read.sizes() &&
                                 gradient.strides() == field.read.strides());
  });
}

bool GradientFields::does_the_same_as(const GradientFields& other) const {
  return had_history_ == other.had_history_ &&
         std::ranges::equal(fields_, other.fields_, [](const Field& a, const Field& b) {
           return a.leaf.is_same(b.leaf) && a.was_set == b.was_set && a.fate == b.fate && a.capture == b.capture;
         });
}

std::vector<at::Tensor> GradientFields::with_gradients(std::span<const at::Tensor> captures) const {
  std::vector<at::Tensor> today;
  for (const Field& field : fields_) {
    if (field.capture < 0) continue;
    if (today.empty()) today.assign(captures.begin(), captures.end());
    today[field.capture] = field.leaf.grad();
  }
  return today;
}

void GradientFields::drop_unread() const {
  for (const Field& field : fields_) {
    if (field.fate != Fate::Kept && field.capture < 0) field.leaf.mutable_grad().reset();
  }
}

void GradientFields::assign(std::vector<at::Tensor>& outputs) const {
  auto next = outputs.begin() + std::ssize(had_history_);
  for (const Field& field : fields_) {
    if (field.fate != Fate::Kept)
      field.leaf.mutable_grad() = field.fate == Fate::Replaced ? std::move(*next++) : at::Tensor();
  }
  outputs.resize(had_history_.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (had_history_[i] && !outputs[i].requires_grad())
      torch::autograd::set_history(outputs[i],
                                   c10::make_intrusive<torch::autograd::Error>(torch::autograd::ERR_BACKWARD_TWICE));
  }
}

}  // namespace kiln::runtime
