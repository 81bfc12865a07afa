#include "compiler/ir/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace kiln::ir {

std::int64_t element_count(const Shape& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies<>());
}

Shape row_major_strides(const Shape& sizes) {
  Shape strides(sizes.size());
  std::int64_t stride = 1;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= std::max<std::int64_t>(sizes[d], 1);
  }
  return strides;
}

std::int64_t Layout::end() const {
  if (element_count(sizes) == 0) return 0;
  std::int64_t last = offset;
  for (std::size_t d = 0; d < sizes.size(); ++d) last += std::max<std::int64_t>(strides[d], 0) * (sizes[d] - 1);
  return last + 1;
}

}  // namespace kiln::ir
