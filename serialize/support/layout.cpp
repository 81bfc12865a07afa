#include "serialize/support/layout.h"

#include <algorithm>

#include "serialize/support/errors.h"
#include "serialize/support/limits.h"

namespace kiln::serialize {

std::int64_t verify_layout(const ir::Layout& layout) {
  const auto bounded = [](std::int64_t value) {
    if (value < 0 || value > limits::kElements) fail_damaged("a tensor's size, stride or offset is out of range");
    return value;
  };
  const auto product = [&](std::int64_t a, std::int64_t b) {
    std::int64_t result = 0;
    return bounded(__builtin_mul_overflow(a, b, &result) ? -1 : result);
  };
  check_limit(layout.sizes.size(), limits::kRank, "dimensions in a tensor");
  if (layout.sizes.size() != layout.strides.size()) fail_damaged("a tensor's sizes and strides differ in number");
  std::int64_t count = 1;
  std::int64_t last = bounded(layout.offset);
  for (std::size_t d = 0; d < layout.sizes.size(); ++d) {
    const std::int64_t size = std::max<std::int64_t>(bounded(layout.sizes[d]), 1);
    count = product(count, size);
    last = bounded(last + product(size - 1, bounded(layout.strides[d])));
  }
  return layout.end();
}

}  // namespace kiln::serialize
