#pragma once

#include <cstdint>

#include "runtime/engine/call.h"
#include "runtime/engine/recorded_call.h"
#include "runtime/engine/store.h"

/// Recorded runs that are taken back: their writes to tensors, their random draws and their changes to the host's
/// state.
namespace kiln::runtime {

enum class Example : std::uint8_t {
  /// The user gave these inputs, so a model may initialise itself from them.
  Given,
  MadeUp,
};

struct DryRun {
  /// Its outputs and written values are copies of what they were.
  RecordedCall recorded;
  /// The version that it was recorded under.
  Store::VersionPtr version;
};

/// Records the original on an example, and takes back all that the run changed, with one exception. What the model does
/// once and for all, such as filling a cache or initialising a layer, stays as after one eager call, and the trace is
/// then that of the next call.
DryRun dry_run(Call& call, const Store& store, Example example);

/// Records a stored trace, which `call` replays, and takes all of it back.
RecordedCall dry_replay(Call& call, const Weights& weights);

/// Records the original, and takes back all but its writes to the inputs. It keeps no results.
RecordedCall rehearsal(Call& call, const Weights& weights);

/// Records a real call of the original, and takes it back if it throws.
RecordedCall record_tentatively(Call& call, const Weights& weights);

}  // namespace kiln::runtime
