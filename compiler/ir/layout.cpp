#include "compiler/ir/layout.h"

#include <algorithm>
#include <cstdlib>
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

Layout Layout::row_major(const Shape& sizes) { return {sizes, row_major_strides(sizes), 0}; }

std::int64_t Layout::end() const {
  if (element_count(sizes) == 0) return 0;
  std::int64_t last = offset;
  for (std::size_t d = 0; d < sizes.size(); ++d) last += std::max<std::int64_t>(strides[d], 0) * (sizes[d] - 1);
  return last + 1;
}

bool Layout::is_row_major() const {
  if (element_count(sizes) == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] != 1 && strides[d] != expected) return false;
    expected *= sizes[d];
  }
  return true;
}

bool Layout::is_dense() const { return permuted(dimension_order()).is_row_major(); }

bool Layout::may_overlap_itself() const {
  if (element_count(sizes) == 0) return false;
  const Layout sorted = permuted(dimension_order());
  std::int64_t reach = 0;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (sorted.sizes[d] == 1) continue;
    if (std::abs(sorted.strides[d]) <= reach) return true;
    reach += std::abs(sorted.strides[d]) * (sorted.sizes[d] - 1);
  }
  return false;
}

Shape Layout::dimension_order() const {
  Shape order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](std::int64_t d) { return std::abs(strides[d]); });
  return order;
}

Layout Layout::permuted(const Shape& order) const {
  Layout result{{}, {}, offset};
  for (const std::int64_t d : order) {
    result.sizes.push_back(sizes[d]);
    result.strides.push_back(strides[d]);
  }
  return result;
}

Layout Layout::coalesced() const {
  Layout result{{}, {}, offset};
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) continue;
    if (!result.sizes.empty() && result.strides.back() == strides[d] * sizes[d]) {
      result.sizes.back() *= sizes[d];
      result.strides.back() = strides[d];
    } else {
      result.sizes.push_back(sizes[d]);
      result.strides.push_back(strides[d]);
    }
  }
  return result;
}

std::optional<Layout> compose(const Layout& outer, const Layout& inner) {
  if (element_count(outer.sizes) == 0) return Layout::row_major(outer.sizes);
  const Layout target = inner.coalesced();
  const Shape place = row_major_strides(target.sizes);
  const std::size_t rank = target.sizes.size();

  // Write the offset and each stride as digits in the target's mixed radix. The result is affine if no digit carries.
  Layout result{outer.sizes, Shape(outer.sizes.size(), 0), target.offset};
  for (std::size_t t = 0; t < rank; ++t) {
    const auto digit = [&](std::int64_t position) { return position / place[t] % target.sizes[t]; };
    std::int64_t lowest = digit(outer.offset);
    std::int64_t highest = lowest;
    result.offset += lowest * target.strides[t];
    for (std::size_t d = 0; d < outer.sizes.size(); ++d) {
      if (outer.sizes[d] == 1) continue;
      const std::int64_t step = digit(outer.strides[d]);
      (step < 0 ? lowest : highest) += step * (outer.sizes[d] - 1);
      result.strides[d] += step * target.strides[t];
    }
    if (lowest < 0 || highest >= target.sizes[t]) return std::nullopt;
  }
  return result;
}

}  // namespace kiln::ir
