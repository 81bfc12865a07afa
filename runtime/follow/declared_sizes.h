#pragma once

#include <span>

#include "compiler/ir/recording.h"

/// Lets one plan serve a segment at all the sizes of a declared range.
namespace kiln::follow {

/// The segment's trace, with the expressions that `declared` has for the same ops. `symbols` are their values in
/// `segment`. It is a guess for all other values.
ir::Trace with_declared_sizes(const ir::Recording& segment, const ir::Trace& declared,
                              std::span<const std::int64_t> symbols);

/// Whether the guess is right for a segment that ran with these values. `values` are those that it was made from.
bool is_instance_of(const ir::Recording& segment, const ir::Trace& symbolic, std::span<const ir::ObservedValue> values,
                    std::span<const std::int64_t> symbols);

}  // namespace kiln::follow
