#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/ir/layout.h"
#include "compiler/ir/size.h"

namespace kiln::ir {

/// Numbers of dimensions.
using Dims = std::vector<std::int64_t>;

/// The dimensions from `first` up to `end`.
Dims dims_from(std::int64_t first, std::int64_t end);
Size count_of(const Sizes& sizes);
Sizes strides_in_order(const Sizes& sizes);
Sizes as_sizes(const Shape& shape);

/// A `Layout` whose numbers may be formulas: index `i` is at `offset + sum(i[d] * strides[d])`.
struct Placement {
  Sizes sizes;
  Sizes strides;
  Size offset;

  static Placement of(const Layout& layout);
  static Placement row_major(const Sizes& sizes);

  [[nodiscard]] bool is_constant() const;
  /// The lowest position, and one past the highest. Both are 0 where there are no elements.
  [[nodiscard]] Size begin() const;
  [[nodiscard]] Size end() const;
  /// Whether element `n`, counted in row-major order, is at `offset + n`.
  [[nodiscard]] bool is_row_major() const;
  /// Whether the elements fill a run from `offset` exactly once, in any order of dimensions.
  [[nodiscard]] bool is_dense() const;
  /// False only where no two indices share a position.
  [[nodiscard]] bool may_overlap_itself() const;
  /// The dimensions from the largest stride to the smallest.
  [[nodiscard]] Dims dimension_order() const;
  [[nodiscard]] Placement permuted(const Dims& order) const;
  /// The same positions in the same order, over the fewest dimensions.
  [[nodiscard]] Placement coalesced() const;

  bool operator==(const Placement&) const = default;
};

/// The one placement that does what `outer` does to the row-major elements of `inner`, where there is one.
std::optional<Placement> compose(const Placement& outer, const Placement& inner);

}  // namespace kiln::ir
