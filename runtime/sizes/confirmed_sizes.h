#pragma once

#include <algorithm>
#include <set>
#include <span>
#include <vector>

#include "compiler/ir/layout.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

/// The values of a trace's symbols for which it is known to hold. Many threads may use it at once.
class ConfirmedSizes {
 public:
  /// A file can list no more.
  static constexpr std::size_t kMost = 1 << 15;

  [[nodiscard]] bool has(std::span<const std::int64_t> symbols) const {
    const auto lock = support::brief_lock(this);
    return sizes_.contains(symbols);
  }
  void add(std::span<const std::int64_t> symbols) {
    const auto lock = support::brief_lock(this);
    if (sizes_.size() < kMost) sizes_.emplace(symbols.begin(), symbols.end());
  }
  /// As `ir::Trace::confirmed`.
  [[nodiscard]] std::vector<ir::Shape> list() const {
    const auto lock = support::brief_lock(this);
    return {sizes_.begin(), sizes_.end()};
  }

 private:
  struct InOrder {
    using is_transparent = void;
    bool operator()(std::span<const std::int64_t> a, std::span<const std::int64_t> b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };
  std::set<ir::Shape, InOrder> sizes_;
};

}  // namespace kiln::runtime
