#include "compiler/ir/placement.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

namespace kiln::ir {

Dims dims_from(std::int64_t first, std::int64_t end) {
  Dims dims(std::max<std::int64_t>(end - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

Size count_of(const Sizes& sizes) { return std::accumulate(sizes.begin(), sizes.end(), Size(1), std::multiplies<>()); }

Sizes strides_in_order(const Sizes& sizes) {
  Sizes strides(sizes.size());
  Size stride = 1;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    if (sizes[d] != 0) stride *= sizes[d];
  }
  return strides;
}

Sizes as_sizes(const Shape& shape) { return {shape.begin(), shape.end()}; }

Placement Placement::of(const Layout& layout) {
  return {as_sizes(layout.sizes), as_sizes(layout.strides), layout.offset};
}

Placement Placement::row_major(const Sizes& sizes) { return {sizes, strides_in_order(sizes), 0}; }

bool Placement::is_constant() const {
  return offset.is_constant() && std::ranges::all_of(sizes, &Size::is_constant) &&
         std::ranges::all_of(strides, &Size::is_constant);
}

Size Placement::begin() const {
  if (count_of(sizes) == 0) return 0;
  Size first = offset;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (strides[d] < 0) first += strides[d] * (sizes[d] - 1);
  }
  return first;
}

Size Placement::end() const {
  if (count_of(sizes) == 0) return 0;
  Size last = offset;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (strides[d] >= 0) last += strides[d] * (sizes[d] - 1);
  }
  return last + 1;
}

bool Placement::is_row_major() const {
  if (count_of(sizes) == 0) return true;
  Size expected = 1;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] != 1 && strides[d] != expected) return false;
    expected *= sizes[d];
  }
  return true;
}

bool Placement::is_dense() const { return permuted(dimension_order()).is_row_major(); }

bool Placement::may_overlap_itself() const {
  if (count_of(sizes) == 0) return false;
  const Placement sorted = permuted(dimension_order());
  Size reach = 0;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (sorted.sizes[d] == 1) continue;
    if (!generally_at_most(reach + 1, abs(sorted.strides[d]))) return true;
    reach += abs(sorted.strides[d]) * (sorted.sizes[d] - 1);
  }
  return false;
}

Dims Placement::dimension_order() const {
  Dims order = dims_from(0, std::ssize(sizes));
  std::ranges::stable_sort(order, std::greater<>(), [&](std::int64_t d) { return std::abs(strides[d].typical()); });
  return order;
}

Placement Placement::permuted(const Dims& order) const {
  Placement result{{}, {}, offset};
  for (const std::int64_t d : order) {
    result.sizes.push_back(sizes[d]);
    result.strides.push_back(strides[d]);
  }
  return result;
}

Placement Placement::coalesced() const {
  Placement result{{}, {}, offset};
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

std::optional<Placement> compose(const Placement& outer, const Placement& inner) {
  if (count_of(outer.sizes) == 0) return Placement::row_major(outer.sizes);
  const Placement target = inner.coalesced();

  // Write the offset and each stride as digits in the target's mixed radix. The result is affine if no digit carries.
  Placement result{outer.sizes, Sizes(outer.sizes.size(), 0), target.offset};
  Placement rest = outer;
  for (std::size_t t = target.sizes.size(); t-- > 0;) {
    const auto take_digit = [&](Size& position) {
      if (t == 0) return position;
      const auto [quotient, digit] = split(position, target.sizes[t]);
      position = quotient;
      return digit;
    };
    Size lowest = take_digit(rest.offset);
    Size highest = lowest;
    result.offset += lowest * target.strides[t];
    for (std::size_t d = 0; d < outer.sizes.size(); ++d) {
      if (outer.sizes[d] == 1) continue;
      const Size step = take_digit(rest.strides[d]);
      if (!generally_at_most(0, step) && !generally_at_most(step, 0)) return std::nullopt;
      (generally_at_most(0, step) ? highest : lowest) += step * (outer.sizes[d] - 1);
      result.strides[d] += step * target.strides[t];
    }
    if (!generally_at_most(0, lowest) || !generally_at_most(highest, target.sizes[t] - 1)) return std::nullopt;
  }
  return result;
}

}  // namespace kiln::ir
