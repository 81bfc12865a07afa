#include "runtime/engine/entry.h"

#include <c10/core/GradMode.h>

#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

bool needs_gradients_as(const Entry& entry, std::span<const at::Tensor> inputs) {
  if (entry.guards.grad_enabled != c10::GradMode::is_enabled()) return false;
  for (std::size_t i = 0; i < entry.guards.requires_grad.size(); ++i) {
    const at::Tensor& tensor = i < inputs.size() ? inputs[i] : entry.trace.captures[i - inputs.size()];
    if (tensor.requires_grad() != entry.guards.requires_grad[i]) return false;
  }
  return true;
}

}  // namespace

bool Planned::differentiates_like(const Planned& other) const {
  return !gradients == !other.gradients && (step ? other.step && step->does_the_same_as(*other.step) : !other.step);
}

const Fallback* Entry::fallback() const {
  const auto* pause = std::get_if<Pause>(&service);
  return pause != nullptr ? &pause->fallback : std::get_if<Fallback>(&service);
}

BoundTrace Entry::trace_to_save() const {
  if (!usage->confirmed) return trace;
  const auto guarded = std::make_shared<ir::GuardedTrace>(*trace.guarded);
  guarded->trace.confirmed = usage->confirmed->list();
  BoundTrace saved = trace;
  saved.guarded = guarded;
  return saved;
}

Entry Entry::hollow() const {
  const ir::Trace& whole = trace.guarded->trace;
  Entry entry{BoundTrace(std::make_shared<ir::GuardedTrace>(
                  trace.guarded->signature, trace.has_symbols() ? whole : ir::Trace{.inputs = whole.inputs})),
              {guards.host, guards.grad_enabled, guards.requires_grad}};
  if (guards.grad_enabled) entry.guards.requires_grad.resize(whole.inputs.size());
  if (fallback() != nullptr) entry.service = *fallback();
  entry.usage = usage;
  return entry;
}

bool Entry::plan_serves(std::span<const at::Tensor> inputs) const {
  return !trace.has_symbols() || !plan() || plan()->serves(inputs, RangeFit(trace.guarded->trace, inputs).symbols);
}

bool Entry::matches(Call& call) const {
  if (is_replayable() || (planned() && planned()->step && !planned()->step->hold())) return false;
  const std::span<const at::Tensor> inputs = call.inputs();
  const ir::GuardedTrace& guarded = *trace.guarded;
  if (trace.has_symbols()) {
    if (!guards.confirmed_inputs.empty() && !repeats_as(inputs, guards.confirmed_inputs)) return false;
    const RangeFit fit(guarded.trace, inputs);
    return fit.kind == RangeFit::Kind::Within && (!usage->confirmed || usage->confirmed->has(fit.symbols)) &&
           fits_but_for_shapes(guarded.signature, call) && (!plan() || plan()->serves(inputs, fit.symbols)) &&
           needs_gradients_as(*this, inputs);
  }
  return fits_but_for_strides(guarded, call) && has_strides(inputs, guarded.signature.inputs) &&
         repeats_as(inputs, guarded.trace.inputs) && needs_gradients_as(*this, inputs);
}

bool Entry::is_current() const { return trace.captures_keep_their_layouts() && (!guards.host || guards.host->holds()); }

bool Entry::serves_like(const Entry& other) const {
  return service.index() == other.service.index() && needs_gradients() == other.needs_gradients() &&
         is_refused() == other.is_refused() && (!planned() || planned()->differentiates_like(*other.planned()));
}

bool Entry::is_twin_of(const Entry& other) const {
  return serves_like(other) && guards.grad_enabled == other.guards.grad_enabled &&
         guards.requires_grad == other.guards.requires_grad && guards.overlaps == other.guards.overlaps &&
         guards.confirmed_inputs == other.guards.confirmed_inputs && trace.says_the_same_as(other.trace);
}

}  // namespace kiln::runtime
