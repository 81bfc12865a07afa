#pragma once

#include <kiln/options.h>
#include <kiln/report.h>

#include <memory>
#include <string>
#include <vector>

#include "runtime/engine/declared.h"
#include "runtime/engine/planner.h"
#include "runtime/engine/probe.h"
#include "runtime/engine/source.h"
#include "runtime/follow/pace.h"
#include "runtime/follow/segment_planner.h"

namespace kiln::runtime {

/// All of a wrapper that does not depend on its language: it decides for each call whether to run a plan, trace, follow
/// the original or fall back. Any number of threads may use it at once, and a forked child may go on using it.
///
/// Reads that bypass the dispatcher need nothing from the host: `tolist()` becomes a value guard, and `numpy()` and
/// `data_ptr()` refuse the trace.
class Engine {
 public:
  /// What is saved of an engine. The traces' rows are those of `weights`.
  struct Contents {
    Options options;
    std::string name;
    Weights weights;
    std::vector<BoundTrace> traces;
  };

  /// Compiles nothing. With an original, the given traces serve no call. They are saved again until the same call is
  /// traced anew, for as long as `loaded_guard`, if there is one, holds.
  Engine(const Contents& contents, bool has_original, Commons commons = {},
         const std::shared_ptr<const HostGuard>& loaded_guard = nullptr);

  /// Throws what the model throws, `NotTraceable` under `Options::strict`, and `InputMismatch` without an original.
  Outcome call(Call& call);

  /// These two serve a host that has another way to make the call. This one runs a plan, or else does nothing.
  std::optional<Outcome> call_compiled(Call& call);
  /// Records a run that skips nearly all of its arithmetic, and takes it back, but for what it wrote to the inputs. So
  /// it cheaply confirms the call's sizes, or adds them to those that formulas are fitted to. Returns why no plan can
  /// serve such a call, as a clause, or nothing.
  [[nodiscard]] std::string rehearse(Call& call);

  /// Null unless a plan that is built already serves the call, and nothing but its tensors can change that.
  [[nodiscard]] std::unique_ptr<BoundPlan> bind_plan(Call& call);

  /// Records `call` for `example_inputs`, in the caller's modes. It builds no plan, takes the run back, and
  /// keeps the trace past `Options::max_plans`. Where the run cannot be traced it
  /// warns, or throws under `Options::strict`.
  void record_example(Call& call);

  /// The same, but it builds the plan and packs its weights too, so that the next such call is as quick as any. Without
  /// an original it throws `InputMismatch` where no trace fits.
  void warm_up(Call& call, Example example);

  /// These four serve a host that declares ranges of sizes. Each runs the original and takes the run back, and throws
  /// `NotTraceable` where no trace can stand for it. This one stores nothing.
  [[nodiscard]] RecordedCall dry_run(Call& call);
  /// The same without the original's arithmetic, for a host without guards. It also throws what the model does.
  [[nodiscard]] Probe probe(Call& call);
  /// How the original differs from the declaration on this call, as a clause, or nothing.
  [[nodiscard]] std::string difference(Call& call, Declaration declaration);
  /// Stores the declaration for calls like `example`, on which the original must agree with it.
  void declare(Call& example, Declaration declaration);

  /// Counts a call that the host will give to the original itself, as for an argument that no Tree can hold, and throws
  /// `NotTraceable` under `Options::strict`. Returns the warning to give, or nothing where it has been given.
  [[nodiscard]] std::string note_fallback(const std::string& reason);

  /// Follows code of the model's that no trace is made of, such as a method beside `forward`. Returns whether a plan
  /// ran.
  bool follow_code(c10::function_ref<void()> code, std::span<const at::Tensor> inputs, const std::string& reason,
                   follow::Pace& pace);

  /// These serve a host without guards before it saves. This one gives what followed calls in these modes have done
  /// that the stored traces lack.
  [[nodiscard]] Habit::Departures take_departures(const std::vector<bool>& training);
  /// Whether the original does on this call what a stored trace with symbols says. It takes the run back.
  [[nodiscard]] bool bears_out_its_ranges(Call& call);
  /// Unlike `reset`, it keeps the plans for followed calls.
  void forget_traces();

  /// Why a call in eval mode left no trace, as a clause, or nothing where none was made.
  [[nodiscard]] std::string reason_for_no_trace() const;

  /// Tells the engine the parameters and buffers as they are now. Call it before a call or a snapshot
  /// where one may be a new object; changes inside a tensor, `.data` included, need no notice. Traces and plans stay,
  /// unless names or ties differ. It may also be called from `Call::end_trace`, which then refuses that run.
  void bind(Weights weights);

  /// The same for the tensors that are no rows, such as the weights of a model in a function's closure. In the traces
  /// under `guard`, each makes way for its `successor`, which may be itself.
  void replace_constants(const HostGuard& guard, c10::function_ref<at::Tensor(const at::Tensor&)> successor) {
    context_.store.replace_constants(guard, successor);
  }

  /// What `bind` was last given.
  [[nodiscard]] std::shared_ptr<const Weights> weights() const { return context_.store.current()->weights; }

  /// Forgets the plans, and the traces too where there is an original.
  void reset();

  /// It shares the live tensors, and leaves out stale traces.
  [[nodiscard]] Contents snapshot() const;

  /// The traces that could serve a call, from which a host without the original learns the arguments' names.
  [[nodiscard]] std::vector<std::shared_ptr<const ir::GuardedTrace>> traces() const;
  [[nodiscard]] Report report() const;
  [[nodiscard]] const Options& options() const { return context_.options; }
  [[nodiscard]] bool has_original() const { return has_original_; }
  [[nodiscard]] const Commons& commons() const { return context_.commons; }

 private:
  std::optional<Outcome> serve_compiled(Call& call, const Candidates& candidates, const Store::VersionPtr& version);
  std::optional<Outcome> try_plan(const Entry& stored, Call& call, const Store::VersionPtr& version);
  std::optional<Outcome> try_training(const Entry& entry, Call& call, const Store::VersionPtr& version);
  std::optional<Outcome> outcome_of(PlanResult result, const Entry& entry, Call& call, const Store::VersionPtr& version,
                                    bool is_stored);
  std::optional<Outcome> try_plans_on_copies(Call& call, const Store::Version& version);
  std::optional<Fallback> reason_not_to_trace(Call& call, const Candidates& candidates, const Store::Version& version);
  std::optional<Outcome> warm_up_and_serve(Call& reached);
  Outcome trace_and_serve(Call& reached, const Store::Version& version);
  RecordedCall record_real_call(Call& reached, const Store::Version& version, const Relatives& relatives);
  EntryPtr confirm_or_fit(Entry& fresh, Call& reached, const Store::Version& version, const Relatives& relatives);
  EntryPtr keep(Entry fresh, Call& reached, const Store::Version& version, bool sizes_vary, bool ran_plans);
  std::optional<Outcome> serve_again(const Entry& entry, Call& reached);
  Outcome fall_back(Call& call, const Store::Version& version, const Fallback& fallback);
  Outcome follow_call(Call& call, const Fallback& fallback, Habit* habit);
  follow::FollowedRun run_followed(Call& call, follow::Occasion occasion, c10::function_ref<void()> run,
                                   bool takes_footprint);
  void count_followed(Call& call, const follow::FollowedRun& run, const Fallback& fallback);
  void warm_up_segments(Call& reached, Example example);
  void drop_contradicted(const Entry& fresh);
  void spare_named_layers(const Weights& weights);

  Outcome with_source(Call& call, const Store::Version& version, Source::Serve serve);
  std::optional<Entry> entry_from(const RecordedCall& recorded, const Call& call, const Store::Version& version);
  void prepare(Call& call, bool with_plan, Example example);
  void pin(Call& reached, bool with_plan, Example example);
  void announce(Call& call, const Fallback& fallback);
  Outcome count_fallback(Call& call, const Fallback& fallback);
  void touch(const Entry& entry);
  void note_reuse(const Entry& entry);

  bool has_original_;
  Context context_;
  std::unique_ptr<Source> source_;
  JointPlanner joint_planner_{context_.options,
                              context_.commons.memory,
                              context_.account,
                              {[this](const OpCounts& ops) { context_.ledger.count_plan(ops); },
                               [ledger = context_.commons.ledger] { ledger->count_backward_pass(); }}};
  Planner planner_{context_.options, context_.store, context_.commons, context_.account, joint_planner_};
  follow::SegmentPlanner segment_planner_{context_.options, context_.commons.memory, context_.account, joint_planner_,
                                          [this](const OpCounts& ops) { context_.ledger.count_plan(ops); }};
  follow::Pace pace_;
  /// A trace of an unguarded original has contradicted an earlier one, so the others may be out of date too.
  std::atomic<bool> has_contradicted_itself_ = false;
  /// A call without tensors made none either, as a label's lookup does, so the like of it is not recorded again.
  std::atomic<bool> passes_plain_data_ = false;
  /// Orders the entries by their last use.
  std::atomic<std::uint64_t> clock_ = 0;
};

}  // namespace kiln::runtime
