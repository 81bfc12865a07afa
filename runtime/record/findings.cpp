#include "runtime/record/findings.h"

#include <algorithm>

#include "runtime/support/memory.h"

namespace kiln::record {

namespace {

/// A decoder writes dozens of tensors beside hundreds of weights, which is too many pairs to try on each call.
bool any_written_overlaps(std::span<const std::span<const std::byte>> spans, const std::vector<Access>& access) {
  std::vector<std::span<const std::byte>> written;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    if (access[i] != Access::Read && !spans[i].empty()) written.push_back(spans[i]);
  }
  const auto start_of = [](std::span<const std::byte> span) { return span.data(); };
  std::ranges::sort(written, {}, start_of);
  if (std::ranges::adjacent_find(written, support::overlap) != written.end()) return true;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    if (access[i] != Access::Read) continue;
    const auto after = std::ranges::lower_bound(written, spans[i].data() + spans[i].size(), {}, start_of);
    if (after != written.begin() && support::overlap(after[-1], spans[i])) return true;
  }
  return false;
}

}  // namespace

std::vector<ir::InputOverlap> written_overlaps(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures,
                                               const std::vector<Access>& access) {
  std::vector<std::span<const std::byte>> spans;
  spans.reserve(access.size());
  for (const at::Tensor& input : inputs) spans.push_back(support::bytes_of(input));
  for (const at::Tensor& capture : captures) spans.push_back(support::bytes_of(capture));

  std::vector<ir::InputOverlap> overlaps;
  if (!any_written_overlaps(spans, access)) return overlaps;
  const auto count = static_cast<std::int32_t>(spans.size());
  for (std::int32_t written = 0; written < count; ++written) {
    if (access[written] == Access::Read) continue;
    for (std::int32_t other = 0; other < count; ++other) {
      const bool met_already = other <= written && access[other] != Access::Read;
      if (met_already || !support::overlap(spans[written], spans[other])) continue;
      const auto [earlier, later] = std::minmax(written, other);
      overlaps.push_back({later, earlier, spans[later].data() - spans[earlier].data()});
    }
  }
  return overlaps;
}

}  // namespace kiln::record
