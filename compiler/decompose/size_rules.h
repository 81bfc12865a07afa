#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "compiler/ir/size.h"
#include "compiler/ir/trace.h"

/// The sizes of an op's results, from those of its arguments. They are worked out with `ir::Size`, so one rule gives
/// both the numbers for one call and the formulas for all.
namespace kiln::decompose {

/// A node in which an `Expression` stands for the integer at the position that is its `value`.
class SizedCall {
 public:
  explicit SizedCall(const ir::TraceNode& node) : node(node) {}
  virtual ~SizedCall() = default;
  SizedCall(const SizedCall&) = delete;
  SizedCall& operator=(const SizedCall&) = delete;

  [[nodiscard]] virtual ir::Sizes sizes_of(ir::ValueId value) const = 0;
  [[nodiscard]] virtual ir::Size integer_at(std::int64_t position) const = 0;

  const ir::TraceNode& node;
};

using SizeRule = std::function<std::vector<ir::Sizes>(const SizedCall&)>;

/// Null for an op that has none. A rule serves all of an op's overloads, so hold it against one run of the same call
/// before you trust it at other sizes.
const SizeRule* find_size_rule(std::string_view op);

/// For each tensor of the result. Nothing where the rule does not cover the call, or eager would reject its sizes.
std::optional<std::vector<ir::Sizes>> result_sizes(const SizeRule& rule, const SizedCall& call);

/// Calls that have the same key but differ in this may get their results' dimensions in another order from ATen. It is
/// asked only of a call that its rule covers.
bool takes_other_kernel(const SizedCall& call);

}  // namespace kiln::decompose
