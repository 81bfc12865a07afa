#include "runtime/record/findings.h"

#include <algorithm>

#include "runtime/support/memory.h"

namespace kiln::record {

std::vector<ir::InputOverlap> written_overlaps(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures,
                                               const std::vector<Access>& access) {
  std::vector<std::span<const std::byte>> spans;
  spans.reserve(access.size());
  for (const at::Tensor& input : inputs) spans.push_back(support::bytes_of(input));
  for (const at::Tensor& capture : captures) spans.push_back(support::bytes_of(capture));

  std::vector<ir::InputOverlap> overlaps;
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
