#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"
#include "runtime/autograd/gradient_fields.h"
#include "runtime/follow/followed_run.h"
#include "runtime/support/interrupted.h"

namespace kiln::runtime {

/// What a trace assumes about the host language's own state, such as attributes and hooks. It is never saved. The
/// engine asks and destroys it only from within the host's calls, outside `Call::unlocked` and its own locks.
class HostGuard {
 public:
  virtual ~HostGuard() = default;
  [[nodiscard]] virtual bool holds() const = 0;
  /// The same, but for what it assumes about the caller, such as the gradient mode.
  [[nodiscard]] virtual bool holds_for_the_model() const { return holds(); }
  /// A part of `holds` that costs nearly nothing.
  [[nodiscard]] virtual bool may_hold() const { return holds(); }
  /// It will never hold again. Unlike the others, this may be asked at any time.
  [[nodiscard]] virtual bool is_retired() const { return false; }
};

/// What a recorded run changed in the host language's own state.
struct HostChanges {
  /// In the order of how much an example could leak into later calls through them.
  enum class Kind : std::uint8_t {
    None,
    /// It gave values to variables that had none, as when a cache is first filled.
    Fill,
    /// It replaced values, as when a table is made anew for another size.
    Rebuild,
    /// It moved a counter, a running extreme or the like.
    Advance,
  };
  Kind kind = Kind::None;
  /// The weights that lazy layers made for themselves, which cannot be unmade.
  std::vector<at::Tensor> initialised;
  /// Undoes all the rest.
  std::function<void()> put_back = [] {};
};

/// The host's account of a run of the original that was just recorded.
struct HostFindings {
  ir::Tree results;
  /// The leaves of `results`.
  std::vector<at::Tensor> outputs;
  /// Also kept with a refusal, which lasts while it holds. Without one, the engine itself refuses a run that keeps a
  /// tensor it computed, so the host must then hold no reference to `outputs`.
  std::shared_ptr<const HostGuard> guard;
  /// What later calls must run the original for, although the trace says all that they compute: "it prints (net.py:9)".
  std::string effect;
  /// The tensors that the effect put others in place of. A run that used one is refused for its effect.
  std::vector<at::Tensor> overwritten;
  /// For each time that the run read a clock, how many ops it had run, in order.
  std::vector<std::int64_t> clock_reads;
  /// Why this run cannot stand for later ones, with the user's line: "it draws from Python's generator (net.py:12)".
  std::string refusal;
  /// The refusal may be the first call's alone, as where a cache was filled: the next call is recorded once more.
  bool may_settle = false;
  /// False where the host knows of something that a replay's gradients would lack, such as a backward hook.
  bool differentiable = true;
  /// The host saw that the run never asked about or changed the gradient mode, so it would do the same in either.
  bool ignores_grad_mode = false;
  /// As `ir::Signature::distinct_inputs`.
  std::vector<std::int32_t> distinct_inputs;
  /// Tensors that the run could reach only through its arguments, so that the next call has others in their place.
  std::vector<at::Tensor> behind_inputs;
  /// For a training step: every parameter that it could reach.
  std::vector<GradientField> gradient_fields;
};

/// The guards of runs that differed from a call only in their sizes, and that still hold. The host gives one of them
/// back with its findings where it has seen that the guard covers this run too.
struct Precedents {
  std::vector<std::shared_ptr<const HostGuard>> guards;
  /// The host need look for no more than that. Where it finds none, it then gives a guard that never holds.
  bool may_suffice = false;
};

/// One call of a wrapper, as C++ or Python made it. It lives on the caller's stack.
class Call {
 public:
  /// `inputs` are the tensor leaves of the arguments, and `training` is as in `ir::Signature`. Both outlive the call.
  Call(std::span<const at::Tensor> inputs, const std::vector<bool>& training);
  virtual ~Call() = default;

  [[nodiscard]] std::span<const at::Tensor> inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<bool>& training() const { return *training_; }

  /// The arguments as they were before the original ran. A call that finds its plan asks only `has_arguments`.
  virtual const ir::Tree& arguments() = 0;
  /// Whether `arguments()` is `tree`, with numbers compared bit by bit. Override it to answer without building a Tree.
  virtual bool has_arguments(const ir::Tree& tree);

  /// Runs the original on the caller's own arguments and keeps its result. It is called once (for an example, a few
  /// times), with no lock held.
  virtual void run_original() = 0;
  /// Whether a recorded `run_original` may throw so that the host can make the call again in another way. The run is
  /// then taken back.
  [[nodiscard]] virtual bool is_tentative() const { return false; }
  /// These two bracket a `run_original` that is recorded, and are not recorded themselves. Where the original throws,
  /// `end_trace` is not called. Only a `revocable` run may be taken back.
  virtual void begin_trace(bool /*revocable*/) {}
  virtual HostFindings end_trace() = 0;
  /// Follows a revocable run, whether or not it threw. It gives the caller's containers their contents back.
  virtual HostChanges begin_take_back() { return {}; }
  /// Follows `end_trace`. The engine guards these tensors' dtypes, sizes and strides, so the host's guard need not.
  virtual void note_captures(std::span<const at::Tensor> /*captures*/) {}
  /// Asked after `begin_trace`: the inputs as the original will get them. A host may give it an alias of each, so that
  /// an argument is told apart from the same tensor held by the model.
  virtual std::span<const at::Tensor> traced_inputs() { return inputs_; }
  /// Whether `run_original` replays a stored trace, which does nothing that a recorder cannot see.
  [[nodiscard]] virtual bool is_replay() const { return false; }
  /// Whether the host cannot guard what the original reads, so that every call must run its code.
  [[nodiscard]] virtual bool is_unguarded() const { return false; }
  /// Whether the original is expected to go backward itself, so that a real run of it is recorded below autograd. The
  /// host must then be able to guard it, and to list its `gradient_fields`.
  [[nodiscard]] virtual bool is_training_step() const { return false; }
  /// The user's file and line that is running now, or nothing. Asked inside a recorded run, perhaps from within an op.
  virtual std::string location() { return {}; }

  /// Runs `work`, which builds or runs a plan, without the host's global lock. `work` may throw.
  virtual void unlocked(c10::function_ref<void()> work) { work(); }
  /// Runs `work`, which runs a plan, `unlocked` and under any lock that the recorded run behind `guard` took. Returns
  /// false, without running it, where the model changed while the call waited for that lock.
  virtual bool run_plan(const HostGuard* /*guard*/, c10::function_ref<void()> work) {
    unlocked(work);
    return true;
  }
  /// Asked within `run_plan`, between the steps of the plan. It throws an `Interrupted` to end the call.
  virtual void check_for_interrupt() {}
  /// Asked within `run_plan`, of an error from an op. It throws an `Interrupted` where the error stands for one.
  virtual void pass_on_interrupt(const std::exception& /*error*/) {}
  /// Called once for each cause. It may throw.
  virtual void warn(const std::string& message) = 0;

  /// The engine sets this while recorded runs are to be followed too. It is given each of them to run.
  c10::function_ref<follow::FollowedRun(c10::function_ref<void()>)> follow_recorded_run = nullptr;
  /// The engine sets this for a recorded run whose like it has recorded at other sizes.
  const Precedents* precedents = nullptr;

 private:
  std::span<const at::Tensor> inputs_;
  const std::vector<bool>* training_;
};

ir::Signature signature_of(Call& call);
/// Whether `call` has the signature's modes and arguments, and tensors of its dtypes.
bool fits_but_for_shapes(const ir::Signature& signature, Call& call);
/// Whether the tensors have the trace's sizes too, or sizes within its ranges.
bool fits_but_for_strides(const ir::GuardedTrace& guarded, Call& call);

/// How a call was served.
struct Outcome {
  /// Null where the call's result is the one that `run_original` kept. Otherwise the result is `trace->results` with
  /// `outputs` as its leaves, even where the original ran as well.
  std::shared_ptr<const ir::GuardedTrace> trace;
  /// Also set without `trace`, after `end_trace` handed them over.
  std::vector<at::Tensor> outputs;
  /// The one that came with `trace`, in which a host can keep what rebuilds the results. Null for a loaded trace.
  std::shared_ptr<const HostGuard> guard;
  /// The original ran because it cannot be traced.
  bool untraceable = false;
};

}  // namespace kiln::runtime
