#pragma once

#include <atomic>
#include <variant>

#include "runtime/autograd/differentiable.h"
#include "runtime/autograd/gradient_fields.h"
#include "runtime/engine/bound_trace.h"
#include "runtime/engine/call.h"
#include "runtime/engine/fallback.h"
#include "runtime/engine/habit.h"
#include "runtime/plan/plan.h"
#include "runtime/record/findings.h"
#include "runtime/sizes/confirmed_sizes.h"
#include "runtime/support/account.h"

namespace kiln::runtime {

/// What an entry assumes beyond its trace's signature. None of it is saved.
struct Guards {
  std::shared_ptr<const HostGuard> host;
  bool grad_enabled = false;
  /// With `grad_enabled`: for the inputs, then the captures.
  std::vector<bool> requires_grad;
  /// For the inputs, then the captures; empty where the trace writes to none of them.
  std::vector<record::Access> access;
  std::vector<ir::InputOverlap> overlaps;
  /// With symbols and an original, which may ask whether two inputs are one tensor: `number_inputs` of its watched run.
  std::vector<ir::ValueId> confirmed_inputs;
};

struct Gradients {
  std::shared_ptr<const Derivation> derivation;
  /// Set before the entry is shared.
  std::shared_ptr<BackwardHabits> habits;
  /// By the values of the trace's symbols. They are not shared between traces.
  Differentiables by_size;
};

/// A plan serves the entry's calls.
struct Planned {
  /// The plan is built from the recording, and at least one of the two is set.
  std::shared_ptr<const ir::Recording> recording;
  std::shared_ptr<const Plan> plan;
  /// Null where no output needs gradients. While a backward pass is expected, a joint plan serves in `plan`'s place.
  std::shared_ptr<Gradients> gradients;
  /// Null but for a training step.
  std::shared_ptr<const GradientFields> step;
  bool is_random = false;
  /// Where the trace has symbols: their values in `recording`.
  std::vector<std::int64_t> symbols;
  /// With symbols: it neither writes to an input nor returns a view of one, so copies can stand for them.
  bool takes_copies = false;
  /// The `integers_of` the recordings that it came from, to which formulas can be fitted.
  std::vector<ir::Shape> runs;
  /// The `arrangement_of` the recording that the plan is built from.
  std::uint64_t arrangement = 0;

  /// Whether the two leave autograd in the same state.
  [[nodiscard]] bool differentiates_like(const Planned& other) const;
};

/// So many calls go to the source, whatever the model's state, before one is traced again.
struct Pause {
  Fallback fallback;
  std::int64_t calls = 0;
  /// The traces that it replaced led to no plan.
  bool follows_refusals = false;
};

/// The entry had a plan, and its host guard will never hold again. It remains so that the wasted trace is counted.
struct Expired {};

/// The entry matches no call. Its trace is there to be replayed and saved.
enum class Replayable : std::uint8_t {
  /// Nothing could record it again, so it is never replaced.
  LoadedAlone,
  LoadedWithOriginal,
  Declared,
  /// Its run had an effect, such as a warning, that the next may not have.
  Unsettled,
};

/// What a wrapper knows of one kind of call. Once shared it never changes; a changed copy takes its place.
struct Entry {
  struct Usage {
    std::atomic<std::uint64_t> last_call = 0;
    /// It has served a call other than the one that recorded it.
    std::atomic<bool> reused = false;
    /// How many calls it has sent to the source.
    std::atomic<std::int64_t> fallbacks = 0;
    /// Set before the entry is shared, where its trace is saved and nothing guards the original.
    std::unique_ptr<Habit> habit;
    /// Set before the entry is shared, where its trace's formulas were fitted.
    std::unique_ptr<ConfirmedSizes> confirmed;
    Account::Loan loan = 0;
  };

  /// Without `is_saved`, it may hold no more than the signature and the inputs.
  BoundTrace trace;
  Guards guards;
  std::variant<Expired, Planned, Fallback, Pause, Replayable> service;
  bool is_saved = false;
  /// It was asked for by name, so only its plan is ever dropped.
  bool is_pinned = false;
  std::shared_ptr<Usage> usage = std::make_shared<Usage>();

  /// These are null where the entry serves its calls in another way.
  [[nodiscard]] Planned* planned() { return std::get_if<Planned>(&service); }
  [[nodiscard]] const Planned* planned() const { return std::get_if<Planned>(&service); }
  [[nodiscard]] const Plan* plan() const { return planned() ? planned()->plan.get() : nullptr; }
  [[nodiscard]] const Fallback* fallback() const;

  [[nodiscard]] bool falls_back_for(Fallback::Kind kind) const { return fallback() && fallback()->kind == kind; }
  [[nodiscard]] bool needs_gradients() const { return falls_back_for(Fallback::Kind::Gradients); }
  /// Whether a joint plan is to serve its calls for now.
  [[nodiscard]] bool trains() const {
    return planned() && planned()->gradients && planned()->gradients->habits->expects_backward();
  }
  [[nodiscard]] bool is_refused() const {
    return fallback() && !needs_gradients() && !falls_back_for(Fallback::Kind::Unguarded);
  }
  [[nodiscard]] bool is_replayable() const { return std::holds_alternative<Replayable>(service); }
  [[nodiscard]] bool is(Replayable origin) const { return is_replayable() && std::get<Replayable>(service) == origin; }
  [[nodiscard]] bool is_fitted() const { return usage->confirmed != nullptr && planned(); }
  [[nodiscard]] bool is_retired() const { return guards.host && guards.host->is_retired(); }
  /// Whether it is planned, and an extra run of its plan would change nothing.
  [[nodiscard]] bool is_pure() const {
    return planned() && !planned()->is_random && !planned()->step && guards.access.empty();
  }

  /// With the sizes that are confirmed so far, if it is fitted.
  [[nodiscard]] BoundTrace trace_to_save() const;
  /// A copy that matches the same calls and holds no tensor, trace or plan.
  [[nodiscard]] Entry hollow() const;
  /// For inputs within the trace's ranges: whether the plan, if there is one, holds for their sizes and strides.
  [[nodiscard]] bool plan_serves(std::span<const at::Tensor> inputs) const;
  /// Whether the call is of this entry's kind: the same signature, gradient needs, and sharing among its tensors.
  [[nodiscard]] bool matches(Call& call) const;
  /// Whether the model is still as it was when this entry was made.
  [[nodiscard]] bool is_current() const;
  /// Whether the two serve their calls in the same way.
  [[nodiscard]] bool serves_like(const Entry& other) const;
  /// Whether the two were recorded from the same kind of call and say the same of it.
  [[nodiscard]] bool is_twin_of(const Entry& other) const;
};

using EntryPtr = std::shared_ptr<const Entry>;

}  // namespace kiln::runtime
