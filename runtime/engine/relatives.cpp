#include "runtime/engine/relatives.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/formulas.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

/// Two sizes are too often all that a program has, and plans for them alone are faster.
constexpr std::size_t kRunsToFit = 3;
constexpr std::size_t kMostRunsKept = 16;

bool are_alike_but_for_integers(const ir::Argument& a, const ir::Argument& b) {
  const auto is_integer = [](const ir::Argument& one) {
    return std::holds_alternative<std::int64_t>(one.value) || std::holds_alternative<ir::Expression>(one.value);
  };
  const auto* left = std::get_if<ir::Argument::List>(&a.value);
  const auto* right = std::get_if<ir::Argument::List>(&b.value);
  if (left != nullptr && right != nullptr) return std::ranges::equal(*left, *right, are_alike_but_for_integers);
  return (is_integer(a) && is_integer(b)) || ir::identical(a, b);
}

bool is_the_same_capture(const at::Tensor& fresh, const at::Tensor& earlier) {
  if (fresh.is_same(earlier)) return true;
  // A run makes its literals anew, and then only the recorded call and the entry that is made of it hold them.
  return fresh.use_count() <= 2 && fresh.storage().use_count() == 1 && spec_of(fresh) == spec_of(earlier) &&
         std::ranges::equal(support::bytes_of(fresh), support::bytes_of(earlier));
}

/// Whether a trace with symbols can stand for such inputs, given the example whose memory order it has.
bool suit_symbols(const ir::GuardedTrace& run, const ir::Signature& example) {
  const std::vector<ir::ValueId>& ids = run.trace.inputs;
  const auto suits = [](const ir::InputSpec& own, const ir::InputSpec& model) {
    if (own.sizes.size() != model.sizes.size() || ir::element_count(own.sizes) == 0) return false;
    const ir::Shape dense = resized_spec(model, own.sizes).strides;
    for (std::size_t d = 0; d < dense.size(); ++d) {
      if (own.sizes[d] != 1 && own.strides[d] != dense[d]) return false;
    }
    return true;
  };
  return std::ranges::equal(run.signature.inputs, example.inputs, suits) &&
         std::ranges::adjacent_find(ids, std::greater_equal<>()) == ids.end();
}

bool is_served_like(const Entry& fresh, const Entry& earlier) {
  const ir::GuardedTrace& now = *fresh.trace.guarded;
  const ir::GuardedTrace& then = *earlier.trace.guarded;
  return earlier.planned() && fresh.planned()->differentiates_like(*earlier.planned()) &&
         (!fresh.planned()->gradients ||
          *fresh.planned()->gradients->derivation == *earlier.planned()->gradients->derivation) &&
         fresh.planned()->is_random == earlier.planned()->is_random &&
         fresh.guards.requires_grad == earlier.guards.requires_grad && fresh.guards.access == earlier.guards.access &&
         earlier.guards.overlaps.empty() && now.differentiable == then.differentiable &&
         now.signature.distinct_inputs == then.signature.distinct_inputs &&
         departure(fresh.trace, earlier.trace).empty();
}

/// A plan that is yet to be built will take the sizes of 1 in its recording for constants.
bool will_serve(const Entry& fitted, std::span<const at::Tensor> inputs, std::span<const std::int64_t> symbols) {
  if (fitted.plan()) return fitted.plan()->serves(inputs, symbols);
  return std::ranges::equal(symbols, fitted.planned()->symbols, [](auto a, auto b) { return (a == 1) == (b == 1); });
}

Entry fitted_entry(Entry fresh, std::shared_ptr<const ir::GuardedTrace> guarded, std::span<const std::int64_t> symbols,
                   std::vector<ir::Shape> runs) {
  fresh.guards.confirmed_inputs = guarded->trace.inputs;
  fresh.trace.guarded = std::move(guarded);
  fresh.planned()->symbols.assign(symbols.begin(), symbols.end());
  fresh.planned()->runs = std::move(runs);
  fresh.usage->confirmed = std::make_unique<ConfirmedSizes>();
  fresh.usage->confirmed->add(symbols);
  return fresh;
}

/// After the first dimension that has each, as "input_ids_1".
void name_symbols(ir::GuardedTrace& guarded) {
  const std::vector<std::string> inputs = leaf_names(guarded.signature.arguments);
  ir::Trace& trace = guarded.trace;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<ir::Expression>& sizes = trace.sizes[trace.inputs[i]];
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d].kind != ir::Expression::Kind::Symbol || !trace.symbols[sizes[d].value].name.empty()) continue;
      trace.symbols[sizes[d].value].name =
          c10::str(std::isdigit(inputs[i].front()) != 0 ? "input" : "", inputs[i], "_", d);
    }
  }
}

}  // namespace

std::string departure(const BoundTrace& fresh, const BoundTrace& earlier) {
  const auto are_alike = [](const ir::TraceNode& a, const ir::TraceNode& b) {
    const auto are_identical = [](const ir::Argument& x, const ir::Argument& y) { return ir::identical(x, y); };
    return a.op == b.op && a.grad_enabled == b.grad_enabled &&
           std::ranges::equal(a.results, b.results, are_identical) &&
           std::ranges::equal(a.arguments, b.arguments, are_alike_but_for_integers, &ir::NamedArgument::value,
                              &ir::NamedArgument::value);
  };
  const ir::GuardedTrace& now = *fresh.guarded;
  const ir::GuardedTrace& then = *earlier.guarded;
  const auto [own, other] = std::ranges::mismatch(now.trace.nodes, then.trace.nodes, are_alike);
  if (own != now.trace.nodes.end() && other != then.trace.nodes.end()) {
    if (own->op != other->op) return "it calls " + own->op + " in place of " + other->op;
    return "the arguments or results of " + own->op + " depend on the size in a way that kiln cannot follow";
  }
  if (now.trace.nodes.size() != then.trace.nodes.size()) return "it calls another number of ops";
  if (now.trace.outputs != then.trace.outputs || !ir::identical(now.results, then.results))
    return "it returns something else";
  const bool reads_the_same =
      fresh.rows == earlier.rows && std::ranges::equal(fresh.captures, earlier.captures, is_the_same_capture);
  return reads_the_same ? "" : "it uses other weights or constants";
}

Relatives::Relatives(Call& call, const Store::Version& version) {
  const auto has_rank = [](const at::Tensor& input, const ir::InputSpec& spec) {
    return input.dim() == std::ssize(spec.sizes);
  };
  for (const EntryPtr& entry : version.entries) {
    const ir::GuardedTrace& guarded = *entry->trace.guarded;
    if ((!entry->planned() && !(entry->fallback() && entry->fallback()->is_followed())) ||
        entry->guards.grad_enabled != c10::GradMode::is_enabled() ||
        !std::ranges::equal(call.inputs(), guarded.signature.inputs, has_rank) ||
        !fits_but_for_shapes(guarded.signature, call)) {
      continue;
    }
    if (entry->is_fitted() || (!entry->trace.has_symbols() && !takes_shapes_of(guarded, call.inputs()))) {
      entries_.push_back(entry.get());
    } else if (!entry->trace.has_symbols()) {
      has_outdated_own_ = has_outdated_own_ || !entry->is_current();
    }
  }
}

bool Relatives::has_fitted() const { return std::ranges::any_of(entries_, &Entry::is_fitted); }

std::int64_t Relatives::op_count() const {
  std::int64_t most = 0;
  for (const Entry* entry : entries_) most = std::max(most, std::ssize(entry->trace.guarded->trace.nodes));
  return most;
}

std::vector<std::shared_ptr<const HostGuard>> Relatives::guards() const {
  std::vector<std::shared_ptr<const HostGuard>> guards;
  for (const Entry* entry : entries_) {
    const auto& guard = entry->guards.host;
    if (!has_outdated_own_ && guard && entry->planned() && std::ranges::count(guards, guard) == 0 &&
        entry->is_current())
      guards.push_back(guard);
  }
  return guards;
}

Relatives::Outcome Relatives::take(const Entry& fresh, std::span<const at::Tensor> inputs) const {
  if (!fresh.guards.overlaps.empty()) return {};
  const Entry* sibling = nullptr;
  std::shared_ptr<const Plan> plan;
  for (const Entry* entry : entries_) {
    const ir::GuardedTrace& guarded = *entry->trace.guarded;
    if (!entry->is_fitted()) continue;
    const RangeFit fit(guarded.trace, inputs);
    if (fit.kind != RangeFit::Kind::Within || !suit_symbols(*fresh.trace.guarded, guarded.signature) ||
        !is_served_like(fresh, *entry) || !is_instance_of(*fresh.planned()->recording, guarded.trace, fit.symbols)) {
      continue;
    }
    const bool has_its_plan =
        entry->planned()->arrangement == fresh.planned()->arrangement && will_serve(*entry, inputs, fit.symbols);
    if (sibling == nullptr) sibling = entry;
    if (has_its_plan && !plan && entry->trace.captures_keep_their_layouts()) plan = entry->planned()->plan;
    if (!has_its_plan || entry->guards.host != fresh.guards.host || !entry->is_current()) continue;
    entry->usage->confirmed->add(fit.symbols);
    return {.confirmed = entry};
  }
  if (sibling == nullptr) return fit(fresh);

  // The formulas hold, but the call needs another guard or another plan.
  const auto& guarded = sibling->trace.guarded;
  Entry fitted = fitted_entry(fresh, guarded, RangeFit(guarded->trace, inputs).symbols, sibling->planned()->runs);
  fitted.planned()->plan = std::move(plan);
  return {.fitted = std::move(fitted)};
}

Relatives::Outcome Relatives::fit(const Entry& fresh) const {
  const ir::Signature& signature = fresh.trace.guarded->signature;
  if (!suit_symbols(*fresh.trace.guarded, signature)) return {};
  std::vector<ir::Shape> runs = fresh.planned()->runs;
  std::vector<const Entry*> alike;
  for (const Entry* entry : entries_) {
    if (!is_served_like(fresh, *entry) || !suit_symbols(*entry->trace.guarded, signature)) continue;
    alike.push_back(entry);
    for (const ir::Shape& run : entry->planned()->runs) {
      if (run.size() == runs.front().size() && runs.size() < kMostRunsKept && std::ranges::count(runs, run) == 0)
        runs.push_back(run);
    }
  }
  if (runs.size() < kRunsToFit) return {};
  const auto formulas = Formulas::fit(open_trace_of(*fresh.planned()->recording), runs, Formulas::Symbols::InputSizes);
  if (!formulas) return {};

  auto guarded = std::make_shared<ir::GuardedTrace>(*fresh.trace.guarded);
  guarded->trace = formulas->trace();
  name_symbols(*guarded);
  if (std::ranges::count(guarded->trace.symbols, "", &ir::Symbol::name) != 0) return {};
  Entry fitted = fitted_entry(fresh, guarded, formulas->symbols_in(runs.front()), runs);
  std::vector<const Entry*> absorbed;
  for (const Entry* entry : alike) {
    const Planned& planned = *entry->planned();
    if (entry->is_fitted() || entry->is_pinned || planned.plan || entry->guards.host != fresh.guards.host) continue;
    const ir::Shape symbols = formulas->symbols_in(planned.runs.front());
    if (planned.arrangement != fresh.planned()->arrangement ||
        !is_instance_of(*planned.recording, guarded->trace, symbols))
      continue;
    fitted.usage->confirmed->add(symbols);
    absorbed.push_back(entry);
  }
  return {.fitted = std::move(fitted), .absorbed = std::move(absorbed)};
}

}  // namespace kiln::runtime
