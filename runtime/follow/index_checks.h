#pragma once

#include <ATen/core/ivalue.h>

#include "runtime/follow/op_tree.h"

namespace kiln::follow {

class Segment;

/// Whether an op that may raise an error is sure not to on this call: its indices have their values already, and those
/// and its sizes are valid. It then need not end `segment`.
bool is_sure_to_succeed(const KnownOp& known, c10::ArrayRef<c10::IValue> arguments, const Segment& segment);

}  // namespace kiln::follow
