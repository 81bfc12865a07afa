#pragma once

#include <set>
#include <vector>

#include "compiler/ir/placement.h"
#include "compiler/ir/recording.h"
#include "compiler/ir/symbols.h"

namespace kiln::decompose {

/// Where a recording's tensors lie, at every size that a plan serves.
struct Geometry {
  std::vector<ir::Placement> values;  ///< By ValueId.
  ir::Sizes storage_bytes;
  /// For the expressions among the recording's arguments, or null where it has none.
  const ir::Symbols* symbols = nullptr;
};

/// Null where it is missing or None.
const ir::Argument* given_argument(const ir::TraceNode& node, std::string_view name);

/// The integers of a list, or one as a list of one. Nothing for any other argument.
std::optional<ir::Sizes> sizes_in(const ir::Argument& argument, const ir::Symbols* symbols);

std::set<ir::StorageId> written_storages(const ir::Recording& recording);

/// The caller's storages that a backward pass reads, and that its forward pass did not write.
std::set<ir::StorageId> held_storages(const ir::Recording& recording);

/// By storage: how many arguments and outputs of the trace lie in it.
std::vector<int> count_mentions(const ir::Recording& recording);

/// Just what was observed.
Geometry observed_geometry(const ir::Recording& recording);

/// Gives `recording`, which is a replay of `symbolic`, that trace's expressions as its arguments, and works out its
/// geometry from that trace's sizes. Each result is checked against the observed one, and is assumed to lie within its
/// storage. Throws `ir::NeedsFixedSymbols` where there is no telling what other sizes would give.
Geometry generalize(ir::Recording& recording, const ir::Trace& symbolic, const ir::Symbols& symbols);

}  // namespace kiln::decompose
