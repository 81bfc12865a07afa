#pragma once

#include <ATen/core/TensorBody.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"
#include "runtime/engine/call.h"
#include "runtime/plan/plan.h"
#include "runtime/record/findings.h"

namespace kiln::runtime {

/// What a wrapper knows of one kind of call: its trace, its guards and how to serve it. Once shared it never changes; a
/// changed copy takes its place.
struct Entry {
  enum class Service : std::uint8_t {
    Plan,
    /// The plan runs, and its outputs get a backward that replays the trace.
    PlanWithLazyBackward,
    /// Autograd must see each op, so the source runs.
    Gradients,
    /// The source runs, because of `refusal`.
    Refused,
    /// It serves no call. It came from a file or a declaration of ranges, and is a source for replays and for saving.
    Loaded,
  };
  struct Usage {
    std::atomic<std::uint64_t> last_call = 0;
    /// It has served a call other than the one that recorded it.
    std::atomic<bool> reused = false;
    /// How many calls it has sent to the source.
    std::atomic<std::int64_t> fallbacks = 0;
  };

  Service service = Service::Refused;
  /// Without `is_saved`, it may hold no more than the signature and the inputs.
  std::shared_ptr<const ir::GuardedTrace> guarded;
  bool is_saved = false;
  /// It was asked for by name, so only its plan is ever dropped.
  bool is_pinned = false;
  std::string refusal;
  /// Where it is not 0, the entry has no guard, and sends this many calls to the source before one is traced again.
  std::int64_t pause = 0;

  /// Beside the trace's captures: the tensors, what they were like, and their rows in the table, or -1.
  std::vector<at::Tensor> captures;
  std::vector<ir::InputSpec> capture_specs;
  std::vector<std::int32_t> rows;
  /// The specs again, end to end for every call to read: each one's dtype and rank, then each size with its stride.
  std::vector<std::int64_t> packed_specs;

  std::shared_ptr<const HostGuard> guard;
  bool grad_enabled = false;
  /// With `grad_enabled`: for the inputs, then the captures.
  std::vector<bool> requires_grad;
  std::vector<bool> output_requires_grad;
  /// For the inputs, then the captures; empty where the trace writes to none of them.
  std::vector<record::Access> access;
  std::vector<ir::InputOverlap> overlaps;
  bool is_random = false;

  /// Where the trace has symbols: their values in `recording`.
  std::vector<std::int64_t> symbols;
  /// With symbols: it neither writes to an input nor returns a view of one, so copies can stand for them.
  bool takes_copies = false;
  /// With symbols and an original, which may ask whether two inputs are one tensor: `number_inputs` of its watched run.
  std::vector<ir::ValueId> confirmed_inputs;

  /// At least one of the two is set where the service is a plan.
  std::shared_ptr<const ir::Recording> recording;
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<Usage> usage = std::make_shared<Usage>();

  /// A copy that matches the same calls and holds no tensor, trace or plan.
  [[nodiscard]] Entry hollow() const;
  void add_capture(const at::Tensor& tensor);
  [[nodiscard]] bool is_planned() const { return service == Service::Plan || service == Service::PlanWithLazyBackward; }
  [[nodiscard]] bool is_retired() const { return guard && guard->is_retired(); }
  [[nodiscard]] bool has_effects() const { return is_random || !access.empty(); }
  [[nodiscard]] bool has_symbols() const { return !guarded->trace.symbols.empty(); }
  /// For inputs within the trace's ranges: whether the plan, if there is one, holds for their sizes and strides.
  [[nodiscard]] bool plan_serves(std::span<const at::Tensor> inputs) const;
  /// Whether the call is of this entry's kind: the same signature, gradient needs, and sharing among its tensors.
  [[nodiscard]] bool matches(Call& call) const;
  /// Whether the model is still as it was when this entry was made.
  [[nodiscard]] bool is_current() const;
  [[nodiscard]] bool captures_keep_their_shapes() const;
  /// Whether the two hold the same trace over the same weights and equal constants.
  [[nodiscard]] bool has_trace_of(const Entry& other) const;
  /// Whether the two were recorded from the same kind of call and say the same of it.
  [[nodiscard]] bool is_twin_of(const Entry& other) const;
};

using EntryPtr = std::shared_ptr<const Entry>;

/// An id for each input, repeated where the same tensor is passed twice, as in `ir::Trace::inputs`.
std::vector<ir::ValueId> number_inputs(std::span<const at::Tensor> inputs);
/// For each id, the position at which it first occurs.
std::vector<std::size_t> first_positions(const std::vector<ir::ValueId>& ids);

}  // namespace kiln::runtime
