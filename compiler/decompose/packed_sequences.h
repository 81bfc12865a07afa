#pragma once

#include "compiler/decompose/formulas.h"

namespace kiln::decompose {

/// Finds its way around the rows of a `PackedSequence`, in which each step has a row for each sequence that still runs,
/// the longest sequence first. The batch sizes are data, so one plan serves all their values.
///
/// To go backwards is to take each sequence from its own last row. So in both directions all sequences begin together.
class PackedSequences {
 public:
  /// Stops the plan unless the call's `batch_sizes` describe `rows` rows of `batch` sequences.
  PackedSequences(OpCall& call, Size rows, Size batch);

  /// [steps].
  [[nodiscard]] Value batch_sizes() const { return batch_sizes_; }
  /// [steps, batch]: the row that each sequence takes at each step. It is any number once the sequence has ended.
  [[nodiscard]] Value rows_by_step(bool backwards) const;
  /// From states of [steps + 1, batch, units] to [rows, units].
  [[nodiscard]] Value after_each_row(Value states, bool backwards) const;
  /// From states of [steps + 1, parts, batch, units] to [parts, batch, units].
  [[nodiscard]] Value after_each_sequence(Value states) const;

 private:
  Value batch_sizes_;
  /// [steps + 1]: each step's first row, and then the number of rows.
  Value starts_;
  /// [batch].
  Value lengths_;
  /// [rows]: each row's step.
  Value steps_;
};

}  // namespace kiln::decompose
