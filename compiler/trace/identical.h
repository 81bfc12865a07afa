#pragma once

#include "compiler/ir/signature.h"

namespace kiln::trace {

/// Equality for guards, with numbers compared bit by bit: NaN is itself, and -0.0 is not 0.0.
bool identical(const ir::Argument& a, const ir::Argument& b);
bool identical(const ir::Tree& a, const ir::Tree& b);
bool identical(const ir::TraceNode& a, const ir::TraceNode& b);
bool identical(const ir::Signature& a, const ir::Signature& b);
bool identical(const ir::GuardedTrace& a, const ir::GuardedTrace& b);

/// Whether the nodes after this one hold only where it gives the same number or flag again.
bool is_value_guard(const ir::TraceNode& node);

/// Whether the first node at which two traces differ is a value guard, so that they are two sides of one branch.
bool part_at_value_guard(const ir::Trace& a, const ir::Trace& b);

}  // namespace kiln::trace
