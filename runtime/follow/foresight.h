#pragma once

#include <optional>
#include <vector>

#include "runtime/follow/op_key.h"

/// The layouts that a known op gives its results at other sizes than it was learned at.
namespace kiln::follow {

struct Foreseen {
  /// Beside the op's results. Where the call takes another `form` than the learned one did, they mean nothing.
  std::vector<ir::Layout> layouts;
  /// What may make the op take another path although its key is the same, such as a result's size of 1.
  c10::SmallVector<std::int64_t, 4> form;
  bool has_learned_form = false;
};

/// Nothing where only running the op can tell, as where it may raise an error.
std::optional<Foreseen> foresee(const KnownOp& known, const c10::OperatorHandle& op, const OpKey& key,
                                c10::ArrayRef<c10::IValue> arguments);

/// Sets the op's `foresight`, to a way that gives what the op has just given for this call.
void choose_foresight(KnownOp& learned, const c10::OperatorHandle& op, const OpFacts& facts, const OpKey& key,
                      c10::ArrayRef<c10::IValue> arguments);

}  // namespace kiln::follow
