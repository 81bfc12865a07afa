#pragma once

#include <algorithm>
#include <cstdint>

#include "compiler/ir/target.h"

namespace kiln::ir {

/// Attention takes its queries in even blocks whose scores stay in the cache, so its memory is linear in the length.
constexpr std::int64_t queries_per_block(std::int64_t queries, std::int64_t score_bytes_per_query) {
  constexpr std::int64_t kScoreBytes = 4 << 20;
  constexpr std::int64_t kFewestQueries = 96;
  return ceil_div(queries, ceil_div(queries, std::max(kScoreBytes / score_bytes_per_query, kFewestQueries)));
}

}  // namespace kiln::ir
