#include "runtime/plan/fingerprint.h"

#include <algorithm>

#include "runtime/support/checksum.h"

namespace kiln::runtime {

std::uint64_t BlockChecksums::sum_of(std::span<const std::byte> bytes, std::size_t block) {
  const std::span<const std::byte> rest = bytes.subspan(block * kBlockBytes);
  return support::checksum(rest.first(std::min(rest.size(), kBlockBytes)));
}

BlockChecksums::BlockChecksums(std::span<const std::byte> bytes) : sums_(count_for(bytes.size())) {
  for (std::size_t block = 0; block < sums_.size(); ++block) sums_[block] = sum_of(bytes, block);
}

bool BlockChecksums::hold(std::span<const std::byte> bytes, CheckedPart share) const {
  const std::size_t end = share.end(sums_.size());
  for (std::size_t block = share.begin(sums_.size()); block < end; ++block) {
    if (sums_[block] != sum_of(bytes, block)) return false;
  }
  return true;
}

Sample::Sample(std::span<const std::byte> bytes) : size_(std::min(bytes.size(), kPieceBytes)) {
  if (bytes.empty()) return;
  // Zeros, as in a padding row or a pruned matrix, would stay as they are when the weight is scaled.
  const std::byte* last = bytes.last(size_).data();
  places_ = {std::find_if(bytes.data(), last, [](std::byte byte) { return byte != std::byte{0}; }), last};
  for (std::size_t i = 0; i < places_.size(); ++i) std::memcpy(pieces_[i].data(), places_[i], size_);
}

}  // namespace kiln::runtime
