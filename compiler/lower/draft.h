#pragma once

#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/lower/kernel.h"

namespace kiln::lower {

/// A kernel, and how it relates to the graph.
struct Draft {
  /// Until it is scheduled, its nest has the store's loops in row-major order.
  Kernel kernel;
  /// The node whose buffer each parameter from 1 on is.
  std::vector<ir::NodeId> inputs;
  /// Each place at which an inlined node is computed. A node that is read at several positions has several.
  std::vector<std::pair<ir::NodeId, InstrId>> sites;
  /// In a strip, the nest begins with `strip_levels` levels that count its tasks.
  ir::Strip strip;
  std::int32_t strip_levels = 0;
  /// For a kernel that makes a `Repair`: its condition, without which the kernel is skipped.
  ir::NodeId condition = -1;
};

/// The kernel that writes `value` to `destination`. It computes the nodes of `inlined`, looks through views, and loads
/// the rest. Gives nothing where the kernel would be too large.
///
/// It starts from one flat loop, and splits a loop wherever that keeps an index affine. So dimensions that no operand
/// tells apart stay one loop. A strip's tasks must divide the value's elements. An inlined `Repair` is its first
/// operand, or its second if the kernel `repairs`.
std::optional<Draft> draft_kernel(const ir::Graph& graph, ir::NodeId value, const ir::Placement& destination,
                                  const std::unordered_set<ir::NodeId>& inlined, const ir::Strip& strip,
                                  bool repairs = false);

/// The same for the kernel of a `Scatter`, which writes over a copy of its first operand, or of a `Prefix`.
std::optional<Draft> draft_ordered_kernel(const ir::Graph& graph, ir::NodeId id,
                                          const std::unordered_set<ir::NodeId>& inlined);

}  // namespace kiln::lower
