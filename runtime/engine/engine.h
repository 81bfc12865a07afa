#pragma once

#include <kiln/options.h>
#include <kiln/report.h>

#include <memory>
#include <string>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/dry_run.h"
#include "serialize/state.h"

namespace kiln::runtime {

struct Declaration;

/// All of a wrapper that does not depend on its language: it decides for each call whether to run a plan, trace, or
/// fall back. Any number of threads may use it at once, and a forked child may go on using it.
///
/// Reads that bypass the dispatcher need nothing from the host: `tolist()` becomes a value guard, and `numpy()` and
/// `data_ptr()` refuse the trace.
class Engine {
 public:
  /// For a new wrapper, `state` holds the options, the name and the original's parameters and buffers; for a loaded
  /// one, all that the file held. It compiles nothing, and ignores `state.training` and `state.original`, which are the
  /// host's.
  ///
  /// With an original, loaded traces serve no call. They are saved again until the same call is traced anew, for as
  /// long as `loaded_guard`, if there is one, holds.
  Engine(serialize::State state, bool has_original, std::shared_ptr<const HostGuard> loaded_guard = nullptr);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Throws what the model throws, `NotTraceable` under `Options::strict`, and `InputMismatch` without an original.
  Outcome call(Call& call);

  /// Records `call` for `example_inputs`, in the caller's modes. It builds no plan, takes the run back as
  /// `dry_run` does, and keeps the trace past `Options::max_plans`. Where the run cannot be traced it
  /// warns, or throws under `Options::strict`.
  void record_example(Call& call);

  /// The same, but it builds the plan and packs its weights too, so that the next such call is as quick as any. Without
  /// an original it throws `InputMismatch` where no trace fits.
  void warm_up(Call& call, Example example);

  /// These three serve a host that declares ranges of sizes. Each runs the original and takes the run back, and throws
  /// `NotTraceable` where no trace can stand for it. This one stores nothing.
  [[nodiscard]] Tracing rehearse(Call& call);
  /// How the original differs from the declaration on this call, as a clause, or nothing.
  [[nodiscard]] std::string difference(Call& call, Declaration declaration);
  /// Stores the declaration for calls like `example`, on which the original must agree with it.
  void declare(Call& example, Declaration declaration);

  /// Counts a call that the host will give to the original itself, as for an argument that no Tree can hold, and throws
  /// `NotTraceable` under `Options::strict`. Returns the warning to give, or nothing where it has been given.
  [[nodiscard]] std::string note_fallback(const std::string& reason);

  /// Tells the engine the parameters and buffers (no constants) as they are now. Call it before a call or a snapshot
  /// where one may be a new object; changes inside a tensor, `.data` included, need no notice. Traces and plans stay,
  /// unless names or ties differ. It may also be called from `Call::end_trace`, which then refuses that run.
  void bind(std::vector<serialize::TableEntry> tensors);

  /// What `bind` was last given.
  [[nodiscard]] std::shared_ptr<const Store::Table> table() const;

  /// Forgets the plans, and the traces too where there is an original.
  void reset();

  /// The state to save, without stale traces and with `original` left to the host. It shares the live tensors.
  [[nodiscard]] serialize::State snapshot(std::vector<bool> training) const;

  /// The traces that could serve a call, from which a host without the original learns the arguments' names.
  [[nodiscard]] std::vector<std::shared_ptr<const ir::GuardedTrace>> traces() const;
  [[nodiscard]] Report report() const;
  [[nodiscard]] const Options& options() const;
  [[nodiscard]] bool has_original() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// What to warn of when `state` is saved: no inference trace, one side of a value guard, an op off the allowlist.
std::vector<std::string> save_warnings(const serialize::State& state);

}  // namespace kiln::runtime
