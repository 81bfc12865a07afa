#include "runtime/engine/probe.h"

#include <kiln/error.h>

#include <algorithm>

#include "runtime/follow/follower.h"
#include "runtime/record/generator_watch.h"
#include "runtime/record/recorder.h"
#include "runtime/record/undo_log.h"

namespace kiln::runtime {

Probe probe_call(Call& call, const Weights& weights, const follow::Occasion& occasion) {
  const auto guarded = std::make_shared<ir::GuardedTrace>(signature_of(call));
  std::vector<at::Tensor> state(weights.size());
  std::ranges::transform(weights, state.begin(), &Weight::tensor);

  // The generator's state that `undo` keeps bears the recorder's mark, which this removes last.
  const record::GeneratorWatch generator;
  record::UndoLog undo(/*may_seed=*/true);
  record::Findings found;
  try {
    call.begin_trace(/*revocable=*/true);
    follow::Follower follower(occasion, call.traced_inputs(), /*takes_footprint=*/false);
    record::Recorder recorder(call.traced_inputs(), {state, nullptr, &undo});
    recorder.run([&] { follower.run([&] { call.run_original(); }); });
    {
      HostFindings host = call.end_trace();
      found = recorder.finish(host.outputs);
      guarded->results = std::move(host.results);
    }
    follower.finish_probe();
  } catch (const std::exception&) {
    undo.roll_back();
    throw;
  }
  undo.roll_back();
  if (!found.refusal.empty()) throw NotTraceable(found.refusal);

  guarded->trace = found.recording.trace;
  Probe probe{BoundTrace(guarded), std::move(found.recording)};
  for (std::size_t i = 0; i < found.captures.size(); ++i) probe.trace.add_capture(found.captures[i], found.rows[i]);
  return probe;
}

}  // namespace kiln::runtime
