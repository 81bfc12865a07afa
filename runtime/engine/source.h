#pragma once

#include <kiln/options.h>

#include <memory>
#include <optional>
#include <string>

#include "runtime/engine/candidates.h"
#include "runtime/engine/commons.h"
#include "runtime/engine/dry_run.h"
#include "runtime/engine/relatives.h"

namespace kiln::runtime {

/// The parts of one engine that its source works with.
struct Context {
  Options options;
  /// The model's, for messages.
  std::string name;
  Store store;
  Commons commons;
  Ledger& ledger = *commons.ledger;
  Account account;
  TraceBudget budget{account};
};

/// What a wrapper records, and runs where no plan serves a call: its original, or else the traces of its file.
class Source {
 public:
  using Serve = c10::function_ref<Outcome(Call&)>;

  virtual ~Source() = default;

  /// Gives `serve` the call with this source as its original. A file may try several traces, where the value guard of
  /// one misses and an exception passes through `serve`. It may instead `restart` with a call that it has adapted to
  /// its traces, and throws `InputMismatch` where none fits.
  virtual Outcome reach(Call& call, const Store::Version& version, Serve serve, Serve restart) = 0;

  /// These three take a call that `reach` gave. This one runs it, and returns what `count` does.
  virtual Outcome run(Call& reached, c10::function_ref<Outcome()> count) = 0;
  virtual RecordedCall record(Call& reached, const Store::Version& version) = 0;
  virtual DryRun dry_run(Call& reached, Example example) = 0;

  /// For a call that no entry serves.
  virtual std::optional<Fallback> reason_not_to_trace(Call& call, const Candidates& candidates,
                                                      const Store::Version& version) = 0;
  /// None where the source has all its traces already.
  virtual Relatives relatives_of(Call& /*call*/, const Store::Version& /*version*/) { return {}; }
  /// The trace with symbols whose plans may serve copies of this call's inputs in the original's place, if any.
  virtual const BoundTrace* declared_for(Call& /*call*/, const Store::Version& /*version*/) { return nullptr; }
  /// Adds the reason to the report, and throws where `Options::strict` forbids it. Returns the warning that is due.
  virtual std::string note(const Fallback& fallback) = 0;
};

std::unique_ptr<Source> make_original_source(Context& context);
std::unique_ptr<Source> make_file_source(Context& context);

}  // namespace kiln::runtime
