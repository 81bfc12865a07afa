#include "runtime/record/trace_builder.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <utility>

#include "runtime/record/eligibility.h"
#include "runtime/support/memory.h"

namespace kiln::record {
namespace {

/// Past this, the elements that host code reads are data rather than a few switches, and no guard would hold twice.
constexpr std::int64_t kMostGuardedElements = 4096;

constexpr const char* kSharedWithModel = "an argument or a weight is also held under another name";
constexpr const char* kUnseenOrigin =
    "it uses a tensor that was made from foreign memory or on another thread, or that it then discards";

ir::Argument reference_to(ir::ValueId value) { return {ir::ValueRef{value}}; }

std::optional<c10::ScalarType> integer_of_size(std::int64_t bytes) {
  for (const c10::ScalarType type : {c10::kChar, c10::kShort, c10::kInt, c10::kLong}) {
    if (std::cmp_equal(c10::elementSize(type), bytes)) return type;
  }
  return std::nullopt;
}

std::size_t occurrences(std::span<const at::Tensor> tensors, const c10::TensorImpl* impl) {
  return std::ranges::count(tensors, impl, &at::Tensor::unsafeGetTensorImpl);
}

bool is_base_of_any(std::span<const at::Tensor> views, const c10::TensorImpl* impl) {
  return std::ranges::any_of(
      views, [&](const at::Tensor& view) { return view.is_view() && view._base().unsafeGetTensorImpl() == impl; });
}

/// A count of references would include the Python object that a tensor keeps for itself, so this lets go of the tensor
/// and sees whether it lives. If not, `tensor` is left as another with the same memory and history.
bool is_held_elsewhere(at::Tensor& tensor) {
  const WeakTensor original(tensor.getIntrusivePtr());
  at::Tensor substitute = tensor.variable_data();
  if (!tensor.is_leaf())
    torch::autograd::impl::set_gradient_edge(substitute, torch::autograd::impl::gradient_edge(tensor));
  tensor = std::move(substitute);
  auto survivor = original.lock();
  if (!survivor) return false;
  tensor = at::Tensor(std::move(survivor));
  return true;
}

}  // namespace

void TraceBuilder::begin() {
  for (std::int32_t row = 0; row < std::ssize(state_); ++row) {
    rows_.try_emplace(state_[row].unsafeGetTensorImpl(), row);
    if (unusual_kind(state_[row]) == nullptr) values_.watch(state_[row]);
  }
  for (const at::Tensor& input : inputs_) {
    if (rows_.contains(input.unsafeGetTensorImpl())) throw Unsettled(kSharedWithModel);
    const auto [entry, is_new] = externals_.try_emplace(input.unsafeGetTensorImpl());
    if (is_new) entry->second = values_.add_external(input);
    findings_.recording.trace.inputs.push_back(entry->second);
  }
}

ir::ValueId TraceBuilder::value_of(const at::Tensor& tensor) {
  if (const auto value = values_.find(tensor)) return *value;
  if (const auto row = rows_.find(tensor.unsafeGetTensorImpl()); row != rows_.end()) {
    return add_capture(tensor, row->second);
  }
  if (const char* kind = unusual_kind(tensor)) throw Untraceable(std::string("it uses ") + kind);

  // `.data` and the C++ factories make a second tensor over the same memory without calling an op.
  if (const auto source = find_source(tensor)) {
    if (!values_.is_computed(tensor)) assumed_aliases_.emplace_back(tensor.getIntrusivePtr());
    return add_unary("aten::detach", *source, tensor);
  }
  if (values_.is_computed(tensor)) throw Untraceable("it builds a tensor on another one's storage");
  loose_captures_.push_back(findings_.captures.size());
  return add_capture(tensor, -1);
}

std::optional<ir::ValueId> TraceBuilder::find_source(const at::Tensor& tensor) {
  if (const auto twin = values_.find_twin(tensor)) return is_loose_capture(*twin) ? std::nullopt : twin;
  if (!values_.watches(*tensor.storage().unsafeGetStorageImpl())) return std::nullopt;
  const auto row = std::ranges::find_if(state_, [&](const at::Tensor& weight) {
    return unusual_kind(weight) == nullptr && weight.is_alias_of(tensor) && weight.dtype() == tensor.dtype() &&
           weight.storage_offset() == tensor.storage_offset() && weight.sizes() == tensor.sizes() &&
           weight.strides() == tensor.strides();
  });
  if (row == state_.end()) return std::nullopt;
  return value_of(*row);
}

bool TraceBuilder::is_loose_capture(ir::ValueId value) const {
  return std::ranges::any_of(loose_captures_, [&](std::size_t capture) {
    return findings_.recording.trace.captures[capture].value == values_.anchor_of(value);
  });
}

ir::ValueId TraceBuilder::add_capture(const at::Tensor& tensor, std::int32_t row) {
  const ir::ValueId value = values_.add_external(tensor);
  externals_.emplace(tensor.unsafeGetTensorImpl(), value);
  findings_.recording.trace.captures.push_back({value, static_cast<ir::TensorId>(findings_.captures.size())});
  findings_.captures.push_back(tensor);
  findings_.rows.push_back(row);
  return value;
}

ir::ValueId TraceBuilder::add_constant_copy(const at::Tensor& tensor) {
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode no_grad(false);
  return add_capture(tensor.clone(), -1);
}

void TraceBuilder::add_node(ir::TraceNode node, ir::ObservedNode observed) {
  findings_.recording.trace.nodes.push_back(std::move(node));
  findings_.recording.nodes.push_back(std::move(observed));
}

ir::ValueId TraceBuilder::add_unary(std::string op, ir::ValueId source, const at::Tensor& result,
                                    std::vector<ir::NamedArgument> options) {
  const ir::ValueId value = values_.add_result(result, {&source, 1});
  options.insert(options.begin(), {"self", reference_to(source)});
  add_node({std::move(op), std::move(options), {reference_to(value)}});
  return value;
}

void TraceBuilder::add_literal(const at::Tensor& tensor) {
  if (const char* kind = unusual_kind(tensor)) throw Untraceable(std::string("it makes ") + kind);
  if (support::is_foreign(*tensor.storage().unsafeGetStorageImpl())) {
    throw Untraceable("it wraps foreign memory, such as a NumPy array, in a tensor");
  }
  add_unary("aten::clone", add_constant_copy(tensor), tensor, {{"memory_format", {}}});
}

void TraceBuilder::guard_elements(const at::Tensor& tensor) {
  ir::ValueId value = value_of(tensor);
  if (tensor.numel() == 0) return;
  const auto integer = integer_of_size(tensor.element_size());
  if (tensor.numel() > kMostGuardedElements || !integer || tensor.is_conj() || tensor.is_neg()) {
    throw Untraceable("it reads " + std::to_string(tensor.numel()) + " elements with tolist() or numpy()");
  }
  at::Tensor bits = tensor;
  if (!c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) {
    // Compared as floats, NaN would never match and -0.0 would match 0.0.
    bits = tensor.view(*integer);
    const std::string dtype(ir::name_of(static_cast<ir::DType>(*integer)));
    value = add_unary("aten::view.dtype", value, bits, {{"dtype", {dtype}}});
  }
  add_node(
      {"aten::equal", {{"self", reference_to(value)}, {"other", reference_to(add_constant_copy(bits))}}, {{true}}});
}

void TraceBuilder::guard_sizes(ir::ValueId value) {
  const ir::Shape& sizes = values_[value].layout.sizes;
  for (std::int64_t d = 0; d < std::ssize(sizes); ++d) {
    add_node({"aten::size.int", {{"self", reference_to(value)}, {"dim", {d}}}, {{sizes[d]}}});
  }
}

ir::ValueId TraceBuilder::output_value(const at::Tensor& output) {
  const std::size_t loose_before = loose_captures_.size();
  const ir::ValueId value = value_of(output);
  if (loose_captures_.size() != loose_before)
    throw Untraceable("it returns a tensor that no op of the call made or used");
  if (values_.region_of(value).unfilled && output.numel() != 0) throw Untraceable("it returns uninitialised memory");
  // An argument that is returned, even by an in-place op, is the caller's own object.
  const auto external = externals_.find(output.unsafeGetTensorImpl());
  return external == externals_.end() ? value : external->second;
}

Findings TraceBuilder::finish(std::span<const at::Tensor> outputs) {
  ir::Trace& trace = findings_.recording.trace;
  for (const at::Tensor& output : outputs) trace.outputs.push_back(output_value(output));

  std::vector<ir::ValueId> externals = trace.inputs;
  for (const ir::Capture& capture : trace.captures) externals.push_back(capture.value);
  for (std::size_t i = 0; i < externals.size(); ++i) {
    if (!values_.describes(externals[i], i < inputs_.size() ? inputs_[i] : findings_.captures[i - inputs_.size()])) {
      throw Untraceable("it changes the shape or memory of an argument or a weight");
    }
    findings_.access.push_back(values_.region_of(externals[i]).access);
  }
  values_.export_to(findings_.recording, externals, written_overlaps(inputs_, findings_.captures, findings_.access));
  values_.remove_tripwires();
  return std::move(findings_);
}

void TraceBuilder::audit_origins(Findings& findings, std::span<const at::Tensor> outputs, bool history_alive) const {
  for (const WeakTensor& alias : assumed_aliases_) {
    const c10::TensorImpl* impl = alias._unsafe_get_target();
    if (!alias.expired() && occurrences(outputs, impl) == 0 && !is_base_of_any(outputs, impl)) {
      throw Unsettled(kSharedWithModel);
    }
  }
  for (const std::size_t position : loose_captures_) {
    at::Tensor& capture = findings.captures[position];
    const bool foreign = support::is_foreign(*capture.storage().unsafeGetStorageImpl());
    if (is_held_elsewhere(capture)) {
      const bool held_by_run = history_alive || is_base_of_any(outputs, capture.unsafeGetTensorImpl()) ||
                               occurrences(outputs, capture.unsafeGetTensorImpl()) != 0;
      if (foreign && held_by_run) throw Untraceable(kUnseenOrigin);
      continue;
    }
    // Two kinds of temporary are harmless: the `.data` of a tensor that lives on, and the number that C++ indexing
    // wraps without an op.
    const bool memory_lives_on = capture.storage().use_count() > 1;
    const bool is_number = capture.dim() == 0 && !foreign;
    if (!memory_lives_on && !is_number) throw Unsettled(kUnseenOrigin);
  }
}

void TraceBuilder::audit_escapes(std::span<const at::Tensor> outputs) const {
  for (const auto& [impl, live] : values_.live()) {
    if (live.tensor.expired() || is_base_of_any(outputs, impl)) continue;
    const std::size_t as_input = occurrences(inputs_, impl);
    if (externals_.contains(impl) && (as_input == 0 || impl->requires_grad())) continue;
    if (live.tensor.use_count() > as_input + occurrences(outputs, impl)) {
      throw Unsettled("it stores a tensor of the call for later");
    }
  }
}

}  // namespace kiln::record
