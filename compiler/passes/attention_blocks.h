#pragma once

#include "compiler/passes/layers.h"

namespace kiln::passes {

/// Cuts attention's queries into blocks, each of which is one task of a strip. A thread then takes a block from its
/// scores to its output while they are in the cache, and memory is linear in the length.
///
/// The nodes that are added to the graph from its making until `join` are the strip, and have `tasks()` rows of blocks.
class AttentionBlocks {
 public:
  /// With fewer queries, each key is used too seldom to repay laying the keys out.
  static bool are_worthwhile(Size queries) { return queries.typical() >= 4; }
  /// [batch, depth, keys], stored so that tiles can run along the keys. For use before the strip begins.
  static Value lay_out_keys(Value keys);

  AttentionBlocks(ir::Graph& graph, Size batch, Size queries);

  [[nodiscard]] Size tasks() const { return batch_ * blocks_; }
  [[nodiscard]] Size rows() const { return rows_; }

  /// From `batch * queries` rows to [tasks, rows, columns]. The last block is filled up with the last query.
  [[nodiscard]] Value by_query(Value x, Size columns) const;
  /// From [batch, m, n] to [tasks, m, n].
  [[nodiscard]] Value for_each_block(Value x) const;
  /// From [tasks, rows, columns] back to [batch, queries, columns]. Ends the strip.
  [[nodiscard]] Value join(Value x) const;

 private:
  ir::Graph& graph_;
  Size batch_;
  Size queries_;
  Size blocks_;
  Size rows_;
  ir::StripScope strip_;
};

}  // namespace kiln::passes
