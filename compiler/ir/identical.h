#pragma once

#include "compiler/ir/signature.h"

namespace kiln::ir {

/// Equality for guards, with numbers compared bit by bit: NaN is itself, and -0.0 is not 0.0.
bool identical(const Argument& a, const Argument& b);
bool identical(const Tree& a, const Tree& b);
bool identical(const TraceNode& a, const TraceNode& b);
bool identical(const Signature& a, const Signature& b);
bool identical(const GuardedTrace& a, const GuardedTrace& b);

/// Whether the nodes after this one hold only where it gives the same number or flag again.
bool is_value_guard(const TraceNode& node);

/// Whether the first node at which two traces differ is a value guard, so that they are two sides of one branch.
bool part_at_value_guard(const Trace& a, const Trace& b);

}  // namespace kiln::ir
