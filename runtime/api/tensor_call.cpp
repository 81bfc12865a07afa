#include "runtime/api/tensor_call.h"

#include <kiln/error.h>

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/sizes/specs.h"

namespace kiln::runtime {
namespace {

using TreeKind = ir::Tree::Kind;

ir::Argument constant_in(const c10::IValue& value) {
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isString()) return {value.toStringRef()};
  if (value.isNone() || value.isTensor()) return {};
  throw Error("kiln can return tensors, and tuples, vectors and dicts of them, but the model returned a " +
              value.tagKind());
}

ir::Tree flatten(const c10::IValue& value, std::vector<at::Tensor>& leaves) {
  ir::Tree tree;
  if (value.isTensor() && value.toTensor().defined()) {
    leaves.push_back(value.toTensor());
  } else if (value.isTuple()) {
    tree.kind = TreeKind::Tuple;
    for (const c10::IValue& item : value.toTupleRef().elements()) tree.children.push_back(flatten(item, leaves));
  } else if (value.isList()) {
    tree.kind = TreeKind::List;
    for (const c10::IValue& item : value.toListRef()) tree.children.push_back(flatten(item, leaves));
  } else if (value.isGenericDict()) {
    tree.kind = TreeKind::Dict;
    for (const auto& item : value.toGenericDict()) {
      tree.keys.push_back(constant_in(item.key()));
      tree.children.push_back(flatten(item.value(), leaves));
    }
  } else {
    tree.kind = TreeKind::Constant;
    tree.constant = constant_in(value);
  }
  return tree;
}

bool has_geometry_of(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

}  // namespace

const ir::Tree& TensorCall::arguments() {
  if (form_ != nullptr) return *form_;
  positional_.kind = TreeKind::Call;
  positional_.keys.resize(inputs().size());
  positional_.children.resize(inputs().size());
  return positional_;
}

bool TensorCall::has_arguments(const ir::Tree& tree) {
  if (form_ != nullptr) return ir::identical(*form_, tree);
  // With an original, all traces that serve calls come from this class, and the count of inputs is checked elsewhere.
  return original_ != nullptr;
}

void TensorCall::begin_trace(bool revocable) {
  is_revocable_ = revocable;
  aliases_.clear();
  for (const std::size_t first : first_positions(number_inputs(inputs()))) {
    const at::Tensor& input = inputs()[first];
    // A view of a leaf is no leaf, which a model that differentiates by its argument would notice.
    const at::Tensor alias = input.requires_grad() ? input : input.alias();
    aliases_.push_back(first < aliases_.size() ? aliases_[first] : alias);
  }
  is_traced_ = true;
}

void TensorCall::run_original() {
  std::vector<at::Tensor> arguments = is_traced_ ? aliases_ : std::vector(inputs().begin(), inputs().end());
  auto result = original_->invoke(original_->module.get(), arguments);
  if (!result) {
    throw InputMismatch("The model was given " + std::to_string(arguments.size()) +
                        " tensors, but it cannot be called with that many.");
  }
  result_ = std::move(*result);
}

HostFindings TensorCall::end_trace() {
  is_traced_ = false;
  for (std::size_t i = 0; i < aliases_.size() && !is_revocable_; ++i) {
    // The model reshaped its argument in place. That refuses the trace, but the caller must still see it.
    if (!has_geometry_of(aliases_[i], inputs()[i])) inputs()[i].set_data(aliases_[i].variable_data());
  }
  HostFindings run;
  run.results = flatten(std::exchange(result_, {}), run.outputs);
  return run;
}

void TensorCall::check_for_interrupt() {
  struct Stopped final : Cancelled, Interrupted {
    using Cancelled::Cancelled;
  };
  if (stop != nullptr && stop->stop_requested()) throw Stopped("The call was cancelled.");
}

void TensorCall::warn(const std::string& message) { TORCH_WARN(message); }

std::vector<at::Tensor> TensorCall::outputs_of(Outcome outcome) {
  if (!result_.isNone()) flatten(result_, outcome.outputs);
  for (std::size_t i = 0; i < aliases_.size(); ++i) {
    std::ranges::replace_if(
        outcome.outputs, [&](const at::Tensor& output) { return output.is_same(aliases_[i]); }, inputs()[i]);
  }
  return std::move(outcome.outputs);
}

}  // namespace kiln::runtime
