#pragma once

#include <cstdint>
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

  /// One past the highest position, or 0 where there are no elements.
  [[nodiscard]] std::int64_t end() const;

  bool operator==(const Layout&) const = default;
};

}  // namespace kiln::ir
