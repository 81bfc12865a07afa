#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace kiln::ir {

using Shape = std::vector<std::int64_t>;

std::int64_t element_count(const Shape& sizes);
Shape row_major_strides(const Shape& sizes);

/// Where the elements of a tensor lie in a flat run of elements: index `i` is at `offset + sum(i[d] * strides[d])`.
struct Layout {
  Shape sizes;
  Shape strides;
  std::int64_t offset = 0;

  static Layout row_major(const Shape& sizes);

  /// One past the highest position, or 0 where there are no elements.
  [[nodiscard]] std::int64_t end() const;
  /// Whether element `n`, counted in row-major order, is at `offset + n`.
  [[nodiscard]] bool is_row_major() const;
  /// Whether the elements fill a run from `offset` exactly once, in any order of dimensions.
  [[nodiscard]] bool is_dense() const;
  /// False only where no two indices share a position.
  [[nodiscard]] bool may_overlap_itself() const;
  /// The dimensions from the largest stride to the smallest.
  [[nodiscard]] Shape dimension_order() const;
  [[nodiscard]] Layout permuted(const Shape& order) const;
  /// The same positions in the same order, over the fewest dimensions.
  [[nodiscard]] Layout coalesced() const;

  bool operator==(const Layout&) const = default;
};

/// The one layout that does what `outer` does to the row-major elements of `inner`, where there is one.
std::optional<Layout> compose(const Layout& outer, const Layout& inner);

}  // namespace kiln::ir
