#include "compiler/decompose/view_rules.h"

#include <algorithm>
#include <array>
#include <map>

namespace kiln::decompose {
namespace {

using ir::Dims;
using ir::Placement;
using ir::Size;
using ir::Sizes;
using Views = std::optional<std::vector<Placement>>;

constexpr auto kCopiesIfNeeded =
    std::to_array<std::string_view>({"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"});
constexpr auto kKeepsOrder = std::to_array<std::string_view>({"view",          "view_as",
                                                              "_unsafe_view",  "_reshape_alias",
                                                              "unflatten",     "squeeze",
                                                              "unsqueeze",     "alias",
                                                              "detach",        "type_as",
                                                              "dropout",       "feature_dropout",
                                                              "alpha_dropout", "feature_alpha_dropout",
                                                              "lift_fresh",    "resolve_conj",
                                                              "resolve_neg",   "atleast_1d",
                                                              "atleast_2d",    "atleast_3d",
                                                              "positive"});

std::int64_t wrapped(const ViewCall& call, Size dim) {
  return dim.fixed() < 0 ? dim.fixed() + std::ssize(call.base.sizes) : dim.fixed();
}

Size integer(const ViewCall& call, std::string_view name) {
  const Sizes given = call.integers(name);
  return given.empty() ? 0 : given.front();
}

std::int64_t dimension(const ViewCall& call, std::string_view name = "dim") {
  return wrapped(call, integer(call, name));
}

Dims all_dims(const ViewCall& call) { return ir::dims_from(0, std::ssize(call.base.sizes)); }

Views in_same_order(const ViewCall& call) {
  if (!agree(count_of(call.sizes.front()), count_of(call.base.sizes))) return std::nullopt;
  const auto result = compose(Placement::row_major(call.sizes.front()), call.base);
  return result ? Views({*result}) : std::nullopt;
}

Views permuted(const ViewCall& call, const Dims& order) { return {{call.base.permuted(order)}}; }

Views swapped(const ViewCall& call, std::int64_t a, std::int64_t b) {
  Dims order = all_dims(call);
  if (order.size() > 1) std::swap(order.at(a), order.at(b));
  return permuted(call, order);
}

Views reversed(const ViewCall& call) {
  Dims order = all_dims(call);
  std::ranges::reverse(order);
  return permuted(call, order);
}

Views permute(const ViewCall& call) {
  Dims order;
  for (const Size dim : call.integers("dims")) order.push_back(wrapped(call, dim));
  return permuted(call, order);
}

Views move_dims(const ViewCall& call) {
  const Sizes from = call.integers("source");
  const Sizes to = call.integers("destination");
  Dims rest = all_dims(call);
  Dims order(rest.size(), -1);
  for (std::size_t i = 0; i < from.size(); ++i) {
    order.at(wrapped(call, to.at(i))) = wrapped(call, from[i]);
    std::erase(rest, wrapped(call, from[i]));
  }
  auto next = rest.begin();
  for (std::int64_t& d : order) d = d < 0 ? *next++ : d;
  return permuted(call, order);
}

Views expand(const ViewCall& call) {
  const Sizes& sizes = call.sizes.front();
  Placement result{sizes, Sizes(sizes.size(), 0), call.base.offset};
  const std::size_t added = sizes.size() - call.base.sizes.size();
  for (std::size_t d = 0; d < call.base.sizes.size(); ++d) {
    if (call.base.sizes[d] == 1) continue;
    if (!agree(call.base.sizes[d], sizes.at(added + d))) return std::nullopt;
    result.strides[added + d] = call.base.strides[d];
  }
  return {{result}};
}

/// `length` elements along the call's dimension, from `start` on; or that one element, without the dimension.
std::optional<Placement> part(const ViewCall& call, Size start, std::optional<Size> length, Size step = 1) {
  const std::int64_t dim = dimension(call);
  Placement result = call.base;
  if (start < 0 || start + (length.value_or(1) - 1) * step >= result.sizes.at(dim)) return std::nullopt;
  result.offset += start * result.strides[dim];
  if (length) {
    result.sizes[dim] = *length;
    result.strides[dim] *= step;
  } else {
    result.sizes.erase(result.sizes.begin() + dim);
    result.strides.erase(result.strides.begin() + dim);
  }
  return result;
}

Size from_front(const ViewCall& call, std::string_view name) {
  const Size index = integer(call, name);
  return index < 0 ? index + call.base.sizes.at(dimension(call)) : index;
}

Views slice(const ViewCall& call) {
  const Size step = call.integers("step").empty() ? 1 : integer(call, "step");
  const auto result = part(call, max(from_front(call, "start"), 0), call.sizes.front().at(dimension(call)), step);
  return result ? Views({*result}) : std::nullopt;
}

Views select(const ViewCall& call) {
  const auto result = part(call, from_front(call, "index"), std::nullopt);
  return result ? Views({*result}) : std::nullopt;
}

/// The results follow one another along the dimension, and cover it.
Views pieces(const ViewCall& call) {
  const std::int64_t dim = dimension(call);
  std::vector<Placement> results;
  Size start = 0;
  for (const Sizes& sizes : call.sizes) {
    const auto length = sizes.size() == call.base.sizes.size() ? std::optional(sizes.at(dim)) : std::nullopt;
    const auto piece = part(call, start, length);
    if (!piece) return std::nullopt;
    results.push_back(*piece);
    start += length.value_or(1);
  }
  return agree(start, call.base.sizes.at(dim)) ? Views(results) : std::nullopt;
}

Views windows(const ViewCall& call) {
  const std::int64_t dim = dimension(call, "dimension");
  Placement result{call.sizes.front(), call.base.strides, call.base.offset};
  result.strides.push_back(result.strides.at(dim));
  result.strides[dim] *= integer(call, "step");
  return {{result}};
}

}  // namespace

bool copies_only_if_needed(std::string_view name) {
  return std::ranges::find(kCopiesIfNeeded, name) != kCopiesIfNeeded.end();
}

Views place_views(const ViewCall& call) {
  using C = const ViewCall&;
  constexpr auto kTranspose = [](C c) { return swapped(c, dimension(c, "dim0"), dimension(c, "dim1")); };
  static const std::map<std::string_view, Views (*)(C)> rules{
      {"transpose", kTranspose},
      {"swapdims", kTranspose},
      {"swapaxes", [](C c) { return swapped(c, dimension(c, "axis0"), dimension(c, "axis1")); }},
      {"mT", [](C c) { return swapped(c, wrapped(c, -2), wrapped(c, -1)); }},
      {"t", reversed},
      {"numpy_T", reversed},
      {"permute", permute},
      {"movedim", move_dims},
      {"moveaxis", move_dims},
      {"expand", expand},
      {"expand_as", expand},
      {"broadcast_to", expand},
      {"slice", slice},
      {"narrow", slice},
      {"select", select},
      {"split", pieces},
      {"split_with_sizes", pieces},
      {"chunk", pieces},
      {"unsafe_split", pieces},
      {"unsafe_chunk", pieces},
      {"tensor_split", pieces},
      {"unbind", pieces},
      {"unfold", windows},
  };
  if (copies_only_if_needed(call.name) || std::ranges::find(kKeepsOrder, call.name) != kKeepsOrder.end())
    return in_same_order(call);
  const auto rule = rules.find(call.name);
  return rule == rules.end() ? std::nullopt : rule->second(call);
}

}  // namespace kiln::decompose
