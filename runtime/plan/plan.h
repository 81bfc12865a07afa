#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>
#include <kiln/options.h>

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/ir/recording.h"
#include "runtime/plan/phase_times.h"

namespace kiln::runtime {

/// What the plans of one wrapper share: packed and folded weights, and arenas. Safe to use from many threads.
struct PlanMemory;
std::shared_ptr<PlanMemory> make_plan_memory(std::shared_ptr<PhaseTimes> times = std::make_shared<PhaseTimes>());

/// What a forward pass leaves for its backward pass.
struct Tape;
class BoundPlan;

struct PlanSettings {
  Options options;
  std::shared_ptr<PlanMemory> memory;
  /// Beside the trace's captures, as `choose_encodings` gives them, or empty.
  std::vector<ir::Encoding> encodings;
  /// The name of a pass to leave out, for tests.
  std::string without_pass;
  /// For a plan that is to serve other sizes too: the trace with symbols of which the recording is a replay, and the
  /// values that they had in it.
  const ir::Trace* symbolic = nullptr;
  std::vector<std::int64_t> symbols;
};

/// Whether a plan is built even where it will not repay its time. With a lower precision, eager's results would differ.
inline bool always_compiles(const Options& options) { return options.strict || options.precision != Precision::Full; }

/// For a plan of these captures and no symbols.
PlanSettings settings_for(std::span<const at::Tensor> captures, const Options& options,
                          std::shared_ptr<PlanMemory> memory);

/// How many of the trace's ops run as generated code, and how many through ATen, by name ("aten::linear").
struct OpCounts {
  std::map<std::string, std::int64_t> generated;
  std::map<std::string, std::int64_t> aten;
};

struct PlanResult {
  enum class Status : std::uint8_t {
    Done,
    /// At `node`, a value guard or the size of an ATen result differed from the trace.
    Missed,
    /// A kernel met what eager rejects, such as an index out of range. The interpreter will raise eager's own error.
    Faulted,
    /// It did not run, because the model changed while the call waited for the model's lock.
    Outdated,
    /// A weight no longer fits its lossless encoding. `Plan::run` deals with this, and never gives it.
    Outgrown,
  };
  /// Unless it is `Done`, the call has had no effect: nothing was written, and the generator is as it was.
  Status status = Status::Done;
  std::int32_t node = -1;
  /// Beside `trace.outputs`. They have eager's strides, alias as eager's do, and carry no autograd history of the
  /// plan's.
  std::vector<at::Tensor> outputs;
};

/// The compiled form of one Recording. Any number of threads may run it at once.
class Plan {
 public:
  /// Compiles for this CPU, within `KILN_CPU` as it is set now. One that encodes weights keeps what it was built from,
  /// unless it stands in for another.
  Plan(const ir::Recording& recording, const PlanSettings& settings, bool keeps_recipe = true);
  ~Plan();
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  /// Whether the plan holds for these values of its trace's symbols and for inputs with these strides. It does for the
  /// recorded ones, and usually for all others where no symbol is 1. Without symbols it always does. A backward
  /// pass's inputs may be left out.
  [[nodiscard]] bool serves(std::span<const at::Tensor> inputs, std::span<const std::int64_t> symbols) const;

  /// `inputs` and `captures` stand beside the trace's. The caller has checked that their dtypes, sizes, strides and
  /// overlaps are those recorded, or that it `serves` them. The plan itself notices where a capture is another tensor
  /// than before, or has other values. `threads` is as in `Options`. `between_steps` may throw to end the run, which
  /// then has no effect.
  ///
  /// A plan with a backward pass runs its forward pass on a new `tape`, without the backward pass's inputs. Any later
  /// run with that tape is the backward pass. The tape must end before the plan does.
  [[nodiscard]] PlanResult run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures, int threads,
                               std::span<const std::int64_t> symbols = {},
                               c10::function_ref<void()> between_steps = nullptr, Tape* tape = nullptr) const;

  /// For arguments as those of `run`, of which the trace changes those that are `written`. Null where the plan has
  /// ATen steps, or its weights cannot be packed.
  [[nodiscard]] static std::unique_ptr<BoundPlan> bind(const std::shared_ptr<const Plan>& plan,
                                                       std::span<const at::Tensor> inputs,
                                                       std::span<const at::Tensor> captures, int threads,
                                                       std::span<const std::int64_t> symbols,
                                                       std::vector<at::Tensor> written);

  [[nodiscard]] const OpCounts& op_counts() const;

 private:
  struct Parts;
  /// The plan that runs in this one's place now, if any.
  [[nodiscard]] const Plan* stand_in(std::span<const at::Tensor> captures) const;

  std::unique_ptr<const Parts> parts_;
};

}  // namespace kiln::runtime
