#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "compiler/ir/placement.h"

namespace kiln::decompose {

/// A call of an op that returns views of its first argument.
struct ViewCall {
  std::string_view name;
  ir::Placement base;
  /// Of each result.
  std::vector<ir::Sizes> sizes;
  /// The integers of the argument with this name; none where it is missing or None.
  std::function<ir::Sizes(std::string_view)> integers;
};

/// Where each result lies, or nothing for an op without a rule. Only sizes that vary need rules: others are observed.
std::optional<std::vector<ir::Placement>> place_views(const ViewCall& call);

/// Whether the op returns a view where the strides allow one, and otherwise a copy.
bool copies_only_if_needed(std::string_view name);

}  // namespace kiln::decompose
