#include "runtime/engine/entry.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_map>

#include "compiler/ir/identical.h"
#include "runtime/engine/signature.h"
#include "runtime/record/eligibility.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

bool repeats_as(std::span<const at::Tensor> inputs, const std::vector<ir::ValueId>& ids) {
  // Comparing each pair needs no memory, which matters for the usual few.
  constexpr std::size_t kFewInputs = 16;
  if (inputs.size() > kFewInputs) return number_inputs(inputs) == ids;
  for (std::size_t later = 1; later < inputs.size(); ++later) {
    for (std::size_t earlier = 0; earlier < later; ++earlier) {
      if (inputs[earlier].is_same(inputs[later]) != (ids[earlier] == ids[later])) return false;
    }
  }
  return true;
}

bool needs_gradients_as(const Entry& entry, std::span<const at::Tensor> inputs) {
  if (entry.grad_enabled != c10::GradMode::is_enabled()) return false;
  for (std::size_t i = 0; i < entry.requires_grad.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : entry.captures[i - inputs.size()];
    if (tensor.requires_grad() != entry.requires_grad[i]) return false;
  }
  return true;
}

}  // namespace

std::vector<ir::ValueId> number_inputs(std::span<const at::Tensor> inputs) {
  std::unordered_map<const c10::TensorImpl*, ir::ValueId> known;
  std::vector<ir::ValueId> ids;
  ids.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    ids.push_back(known.try_emplace(input.unsafeGetTensorImpl(), std::ssize(known)).first->second);
  }
  return ids;
}

std::vector<std::size_t> first_positions(const std::vector<ir::ValueId>& ids) {
  std::unordered_map<ir::ValueId, std::size_t> known;
  std::vector<std::size_t> positions;
  positions.reserve(ids.size());
  for (const ir::ValueId id : ids) positions.push_back(known.try_emplace(id, positions.size()).first->second);
  return positions;
}

bool Entry::matches(Call& call) const {
  if (service == Service::Loaded) return false;
  const std::span<const at::Tensor> inputs = call.inputs();
  if (has_symbols()) {
    if (!confirmed_inputs.empty() &&
        !(inputs.size() == confirmed_inputs.size() && repeats_as(inputs, confirmed_inputs)))
      return false;
    const RangeFit fit(guarded->trace, inputs);
    return fit.kind == RangeFit::Kind::Within && fits_but_for_shapes(guarded->signature, call) &&
           (!plan || plan->serves(inputs, fit.symbols)) && needs_gradients_as(*this, inputs);
  }
  return fits_but_for_strides(*guarded, call) && has_strides(inputs, guarded->signature.inputs) &&
         repeats_as(inputs, guarded->trace.inputs) && needs_gradients_as(*this, inputs);
}

bool Entry::plan_serves(std::span<const at::Tensor> inputs) const {
  return !has_symbols() || !plan || plan->serves(inputs, RangeFit(guarded->trace, inputs).symbols);
}

Entry Entry::hollow() const {
  Entry entry{.service = service == Service::Gradients ? service : Service::Refused, .refusal = refusal};
  const ir::Trace& trace = guarded->trace;
  auto outline =
      std::make_shared<ir::GuardedTrace>(guarded->signature, has_symbols() ? trace : ir::Trace{.inputs = trace.inputs});
  entry.guarded = std::move(outline);
  entry.guard = guard;
  entry.grad_enabled = grad_enabled;
  if (grad_enabled) entry.requires_grad.assign(requires_grad.begin(), requires_grad.begin() + std::ssize(trace.inputs));
  entry.usage = usage;
  return entry;
}

void Entry::add_capture(const at::Tensor& tensor) {
  captures.push_back(tensor);
  const ir::InputSpec& spec = capture_specs.emplace_back(spec_of(tensor));
  packed_specs.insert(packed_specs.end(), {static_cast<std::int64_t>(spec.dtype), std::ssize(spec.strides)});
  for (std::size_t d = 0; d < spec.strides.size(); ++d) {
    packed_specs.insert(packed_specs.end(), {spec.sizes[d], spec.strides[d]});
  }
}

bool Entry::is_current() const {
  std::ranges::for_each(captures, support::prefetch_metadata);
  std::ranges::for_each(captures, support::prefetch_attachments);
  const std::int64_t* expected = packed_specs.data();
  for (const at::Tensor& capture : captures) {
    if (record::unusual_external_kind(capture) != nullptr) return false;
    const c10::IntArrayRef sizes = capture.sizes();
    const c10::IntArrayRef strides = capture.strides();
    if (expected[0] != static_cast<std::int64_t>(capture.scalar_type()) || expected[1] != std::ssize(sizes))
      return false;
    expected += 2;
    for (std::size_t d = 0; d < sizes.size(); ++d, expected += 2) {
      if (expected[0] != sizes[d] || expected[1] != strides[d]) return false;
    }
  }
  return !guard || guard->holds();
}

bool Entry::captures_keep_their_shapes() const { return std::ranges::equal(captures, capture_specs, has_shape); }

bool Entry::has_trace_of(const Entry& other) const {
  if (rows != other.rows || capture_specs != other.capture_specs || !ir::identical(*guarded, *other.guarded)) {
    return false;
  }
  return std::ranges::equal(captures, other.captures, [](const at::Tensor& a, const at::Tensor& b) {
    return a.is_same(b) ||
           (record::unusual_external_kind(a) == nullptr && record::unusual_external_kind(b) == nullptr &&
            std::ranges::equal(support::bytes_of(a), support::bytes_of(b)));
  });
}

bool Entry::is_twin_of(const Entry& other) const {
  return service == other.service && grad_enabled == other.grad_enabled && requires_grad == other.requires_grad &&
         overlaps == other.overlaps && confirmed_inputs == other.confirmed_inputs && has_trace_of(other);
}

}  // namespace kiln::runtime
