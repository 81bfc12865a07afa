#pragma once

#include "runtime/engine/bound_trace.h"
#include "runtime/engine/call.h"
#include "runtime/follow/segment.h"

namespace kiln::runtime {

/// What the original does on one call, without what it computes.
struct Probe {
  BoundTrace trace;
  ir::Recording recording;
};

/// Records and follows a run whose results are dropped before they are computed, and takes it back. Throws
/// `NotTraceable` with a clause where no trace can stand for it.
Probe probe_call(Call& call, const Weights& weights, const follow::Occasion& occasion);

}  // namespace kiln::runtime
