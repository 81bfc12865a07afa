#include "compiler/decompose/size_rules.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace size_rules {
namespace {

using ir::Size;
using ir::Sizes;
using Shapes = std::vector<Sizes>;
using C = const SizedCall&;

const ir::Argument& given(C call, std::string_view name) {
  const ir::Argument* argument = given_argument(call.node, name);
  if (argument == nullptr) throw Unsupported();
  return *argument;
}

bool has(C call, std::string_view name) { return given_argument(call.node, name) != nullptr; }

Shapes tensors_in(C call, const ir::Argument& argument) {
  Shapes shapes;
  for_each_value(argument, [&](ir::ValueId id) { shapes.push_back(call.sizes_of(id)); });
  return shapes;
}

Sizes tensor_in(C call, const ir::Argument& argument) {
  const auto* ref = std::get_if<ir::ValueRef>(&argument.value);
  if (ref == nullptr) throw Unsupported();
  return call.sizes_of(ref->id);
}

Sizes tensor(C call, std::string_view name) { return tensor_in(call, given(call, name)); }
Sizes first(C call) { return tensor_in(call, call.node.arguments.at(0).value); }

std::span<const ir::Argument> items_of(const ir::Argument& argument) {
  const auto* list = std::get_if<ir::Argument::List>(&argument.value);
  return list != nullptr ? std::span(*list) : std::span(&argument, 1);
}

/// A list in which one integer stands for `count` of it.
Sizes integers(C call, std::string_view name, std::size_t count = 1) {
  Sizes sizes;
  for (const ir::Argument& item : items_of(given(call, name))) {
    const auto* open = std::get_if<ir::Expression>(&item.value);
    const auto* plain = std::get_if<std::int64_t>(&item.value);
    if (open == nullptr && plain == nullptr) throw Unsupported();
    sizes.push_back(open != nullptr ? call.integer_at(open->value) : *plain);
  }
  if (sizes.size() == 1) sizes.resize(count, sizes.front());
  return sizes;
}

bool flag(C call, std::string_view name) { return has(call, name) && given(call, name) == ir::Argument{true}; }

std::int64_t wrapped(Size dim, std::size_t rank) {
  const std::int64_t result = dim.example() < 0 ? dim.example() + static_cast<std::int64_t>(rank) : dim.example();
  support_only(result >= 0 && std::cmp_less(result, rank));
  return result;
}

std::int64_t dimension(C call, std::size_t rank, std::string_view name = "dim") {
  return wrapped(integers(call, name).at(0), rank);
}

/// A negative `d` counts from the end.
Size& at(Sizes& sizes, std::int64_t d) { return sizes[wrapped(d, sizes.size())]; }

void require_equal(Size a, Size b) { support_only(a.example() == b.example()); }
void require_equal(const Sizes& a, const Sizes& b) {
  support_only(std::ranges::equal(a, b, {}, &Size::example, &Size::example));
}

Sizes broadcast(Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (std::int64_t d = -std::ssize(b); d < 0; ++d) {
    if (at(a, d).example() == 1 && at(b, d) != 1) {
      at(a, d) = at(b, d);
    } else if (at(b, d).example() != 1) {
      require_equal(at(a, d), at(b, d));
    }
  }
  return a;
}

Sizes without_last(Sizes sizes, std::size_t count) {
  support_only(sizes.size() >= count);
  sizes.resize(sizes.size() - count);
  return sizes;
}

Sizes followed_by(Sizes sizes, const Sizes& more) {
  sizes.insert(sizes.end(), more.begin(), more.end());
  return sizes;
}

Shapes elementwise(C call) {
  Sizes sizes;
  for (const ir::NamedArgument& argument : call.node.arguments) {
    for_each_value(argument.value, [&](ir::ValueId id) { sizes = broadcast(std::move(sizes), call.sizes_of(id)); });
  }
  return {std::move(sizes)};
}

Shapes like_first(C call) { return {first(call)}; }

Shapes as_asked(C call) { return {integers(call, "size")}; }

Sizes reduced(C call, const Sizes& sizes) {
  const Sizes dims = has(call, "dim") && !sizes.empty() ? integers(call, "dim") : Sizes();
  Sizes result;
  for (std::int64_t d = 0; d < std::ssize(sizes); ++d) {
    const bool goes =
        dims.empty() || std::ranges::any_of(dims, [&](Size dim) { return wrapped(dim, sizes.size()) == d; });
    if (!goes || flag(call, "keepdim")) result.push_back(goes ? 1 : sizes[d]);
  }
  return result;
}

Shapes reduction(C call) {
  if (has(call, "other")) return elementwise(call);
  Shapes results(call.node.results.size(), reduced(call, first(call)));
  return results;
}

Shapes trailing_norm(C call) {
  const Sizes x = first(call);
  const Sizes shape = integers(call, "normalized_shape");
  require_equal(followed_by(without_last(x, shape.size()), shape), x);
  for (const std::string_view name : {"weight", "bias"}) {
    if (has(call, name)) require_equal(tensor(call, name), shape);
  }
  return {x};
}

Shapes by_channel(C call) {
  Sizes x = first(call);
  for (const std::string_view name : {"weight", "bias", "running_mean", "running_var"}) {
    if (has(call, name)) require_equal(count_of(tensor(call, name)), at(x, 1));
  }
  if (has(call, "num_groups")) support_only(at(x, 1).example() % integers(call, "num_groups").at(0).example() == 0);
  return {x};
}

Sizes product(Sizes left, Sizes right) {
  require_equal(at(left, -1), at(right, right.size() > 1 ? -2 : -1));
  if (right.size() == 1) return without_last(left, 1);
  if (left.size() == 1) return followed_by(without_last(right, 2), {at(right, -1)});
  return followed_by(broadcast(without_last(left, 2), without_last(right, 2)), {at(left, -2), at(right, -1)});
}

/// The product of two arguments, to which any other is added.
SizeRule product_of(std::string_view left, std::string_view right, std::string_view added = "") {
  return [=](C call) -> Shapes {
    Sizes other = tensor(call, right);
    if (right == "weight") std::ranges::reverse(other);
    const Sizes result = product(tensor(call, left), other);
    if (has(call, added)) require_equal(broadcast(result, tensor(call, added)), result);
    return {result};
  };
}

Shapes einsum(C call) {
  std::string equation = std::get<std::string>(given(call, "equation").value);
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  support_only(arrow != std::string::npos && equation.find('.') == std::string::npos);
  std::map<char, Sizes> by_letter;
  auto letter = equation.begin();
  for (const Sizes& operand : tensors_in(call, given(call, "tensors"))) {
    for (const Size size : operand) {
      by_letter[*letter] = broadcast(by_letter[*letter], {size});
      ++letter;
    }
    ++letter;
  }
  Sizes result;
  for (const char kept : equation.substr(arrow + 2)) result.push_back(by_letter.at(kept).at(0));
  return {result};
}

/// The sizes of `x` once windows have gone over its last dimensions.
Sizes after_windows(C call, Sizes x, const Sizes& kernel) {
  const std::size_t rank = kernel.size();
  const auto* padding_name = std::get_if<std::string>(&given(call, "padding").value);
  const bool keeps_sizes = padding_name != nullptr && *padding_name == "same";
  const Sizes padding = padding_name != nullptr ? Sizes(rank, 0) : integers(call, "padding", rank);
  const Sizes stride = integers(call, "stride").empty() ? kernel : integers(call, "stride", rank);
  const Sizes dilation = has(call, "dilation") ? integers(call, "dilation", rank) : Sizes(rank, 1);
  for (std::int64_t d = 0; d < std::ssize(kernel); ++d) {
    Size& size = at(x, d - std::ssize(kernel));
    support_only(padding.at(d).example() >= 0 && dilation.at(d).example() > 0 && stride.at(d).example() > 0);
    support_only(!keeps_sizes || stride[d].example() == 1);
    if (keeps_sizes) continue;
    // Unlike the others, this op does not count its padding here.
    if (table_name(call.node.op) == "avg_pool3d") support_only(size.example() >= kernel[d].example());
    const Size room = size + 2 * padding.at(d) - dilation.at(d) * (kernel[d] - 1) - 1;
    support_only(room.example() >= 0);
    // With `ceil_mode`, the last window must still start inside the image or its padding before.
    size = 1 + (flag(call, "ceil_mode") ? min(ceil_div(room, stride[d]), (size + padding[d] - 1) / stride[d])
                                        : room / stride[d]);
  }
  return x;
}

Shapes convolution(C call) {
  support_only(!flag(call, "transposed"));
  Sizes weight = tensor(call, "weight");
  Sizes result = after_windows(call, first(call), {weight.begin() + 2, weight.end()});
  Size& channels = at(result, 1 - std::ssize(weight));
  require_equal(channels, weight[1] * integers(call, "groups").at(0));
  if (has(call, "bias")) require_equal(tensor(call, "bias"), {weight[0]});
  channels = weight[0];
  return {result};
}

Shapes transposed_convolution(C call) {
  const Sizes weight = tensor(call, "weight");
  const std::size_t rank = weight.size() - 2;
  Sizes result = first(call);
  support_only(result.size() > rank && result.size() <= weight.size());
  for (std::size_t d = 0; d < rank; ++d) {
    const auto along = [&](std::string_view name) { return integers(call, name, rank).at(d); };
    Size& size = result[result.size() - rank + d];
    size = (size - 1) * along("stride") - 2 * along("padding") + along("dilation") * (weight[d + 2] - 1) +
           along("output_padding") + 1;
    support_only(size.example() > 0);
  }
  Size& channels = at(result, 1 - std::ssize(weight));
  require_equal(channels, weight[0]);
  channels = weight[1] * integers(call, "groups").at(0);
  if (has(call, "bias")) require_equal(tensor(call, "bias"), {channels});
  return {result};
}

Shapes sampled_on_grid(C call) {
  const Sizes image = first(call);
  Sizes result = without_last(tensor(call, "grid"), 1);
  support_only(result.size() + 1 == image.size());
  require_equal(result.at(0), image[0]);
  require_equal(tensor(call, "grid").back(), std::ssize(image) - 2);
  result.insert(result.begin() + 1, image[1]);
  return {result};
}

SizeRule pooling(std::size_t rank) {
  return [=](C call) {
    return Shapes(call.node.results.size(), after_windows(call, first(call), integers(call, "kernel_size", rank)));
  };
}

SizeRule resizing(std::size_t rank) {
  return [=](C call) {
    const Sizes x = first(call);
    Sizes result = without_last(x, rank);
    if (has(call, "output_size"))
      return Shapes(call.node.results.size(), followed_by(result, integers(call, "output_size", rank)));
    for (const ir::Argument& item : items_of(given(call, "scale_factors"))) {
      // Only these scale a size without rounding.
      const double scale = std::get<double>(item.value);
      const Size size = x.at(result.size());
      int exponent = 0;
      support_only(std::frexp(scale, &exponent) == 0.5 || scale == std::floor(scale));
      result.push_back(scale < 1 ? size / std::llround(1 / scale) : size * std::llround(scale));
    }
    return Shapes{result};
  };
}

Shapes attention(C call) {
  support_only(!flag(call, "enable_gqa"));
  Sizes key = tensor(call, "key");
  std::swap(at(key, -1), at(key, -2));
  const Sizes scores = product(tensor(call, "query"), key);
  if (has(call, "attn_mask")) require_equal(broadcast(scores, tensor(call, "attn_mask")), scores);
  return {product(scores, tensor(call, "value"))};
}

/// The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
Shapes whole_attention(C call) {
  Sizes x = first(call);
  require_equal(at(x, -1), integers(call, "embed_dim").at(0));
  for (const std::string_view name : {"key", "value"}) {
    if (has(call, name)) require_equal(tensor(call, name), x);
  }
  if (has(call, "mask")) {
    Sizes mask = tensor(call, "mask");
    require_equal(at(mask, -1), at(x, 1));
    require_equal(at(mask, 0), at(x, mask.size() == 2 && integers(call, "mask_type").at(0) == 0 ? 1 : 0));
    if (mask.size() == 4) require_equal(at(mask, -2), at(x, 1));
  }
  if (!flag(call, "need_weights")) return {x};
  Sizes weights{x[0], x[1], x[1]};
  if (!flag(call, "average_attn_weights")) weights.insert(weights.begin() + 1, integers(call, "num_head").at(0));
  return {x, weights};
}

Shapes recurrent(C call) {
  Sizes x = first(call);
  Shapes results = tensors_in(call, given(call, "hx"));
  Sizes first_weight = tensors_in(call, given(call, "params")).at(0);
  require_equal(at(x, -1), at(first_weight, 1));
  // A packed sequence's batch is among its values.
  const Size batch = has(call, "batch_sizes") ? at(results.at(0), 1) : at(x, flag(call, "batch_first") ? 0 : 1);
  for (Sizes& state : results) require_equal(at(state, 1), batch);
  at(x, -1) = at(results.at(0), -1) * (flag(call, "bidirectional") ? 2 : 1);
  results.insert(results.begin(), x);
  return results;
}

Shapes recurrent_cell(C call) {
  Sizes x = first(call);
  Shapes states = tensors_in(call, given(call, "hx"));
  require_equal(at(x, 1), tensor(call, "w_ih").at(1));
  for (const Sizes& state : states) require_equal(state, {at(x, 0), tensor(call, "w_hh").at(1)});
  return states;
}

Shapes selected(C call) {
  Sizes x = first(call);
  x[dimension(call, x.size())] = count_of(tensor(call, "index"));
  return {x};
}

/// The three results for the backward pass are as on the op's usual paths.
Shapes bags(C call) {
  constexpr std::int64_t kSum = 0;
  constexpr std::int64_t kMax = 2;
  const std::int64_t mode = integers(call, "mode").at(0).example();
  const Size count = tensor(call, "offsets").at(0) - (flag(call, "include_last_offset") ? 1 : 0);
  const Sizes pooled{count, tensor(call, "weight").at(1)};
  const Size items = mode == kSum && !has(call, "padding_idx") ? 0 : count_of(tensor(call, "indices"));
  return {pooled, {items}, {count}, mode == kMax ? pooled : Sizes{count}};
}

Shapes indexed(C call) {
  const Sizes x = first(call);
  const std::span<const ir::Argument> indices = items_of(given(call, "indices"));
  Sizes picked;
  Sizes kept;
  ir::Dims dims;
  for (std::int64_t d = 0; d < std::ssize(x); ++d) {
    if (d < std::ssize(indices) && std::holds_alternative<ir::ValueRef>(indices[d].value)) {
      picked = broadcast(picked, tensor_in(call, indices[d]));
      dims.push_back(d);
    } else {
      kept.push_back(x[d]);
    }
  }
  support_only(!dims.empty());
  const std::int64_t place = dims.back() - dims.front() + 1 == std::ssize(dims) ? dims.front() : 0;
  kept.insert(kept.begin() + place, picked.begin(), picked.end());
  return {kept};
}

Shapes concatenated(C call) {
  Shapes pieces = tensors_in(call, given(call, "tensors"));
  Sizes result = pieces.at(0);
  const std::int64_t dim = dimension(call, result.size());
  for (Sizes& piece : pieces | std::views::drop(1)) {
    result[dim] += at(piece, dim);
    piece[dim] = result[dim];
    require_equal(piece, result);
  }
  return {result};
}

Shapes stacked(C call) {
  const Shapes pieces = tensors_in(call, given(call, "tensors"));
  Sizes result = pieces.at(0);
  for (const Sizes& piece : pieces) require_equal(piece, result);
  result.insert(result.begin() + dimension(call, result.size() + 1), pieces.size());
  return {result};
}

Shapes repeated(C call) {
  Sizes result = integers(call, "repeats");
  Sizes x = first(call);
  for (std::int64_t d = -std::ssize(x); d < 0; ++d) at(result, d) *= at(x, d);
  return {result};
}

Shapes padded(C call) {
  Sizes x = first(call);
  const Sizes amounts = integers(call, "pad");
  const bool is_constant = !has(call, "mode") || given(call, "mode") == ir::Argument{std::string("constant")};
  for (std::int64_t i = 0; i < std::ssize(amounts) / 2; ++i) {
    Size& size = at(x, -1 - i);
    const auto [least, most] = std::minmax({amounts[2 * i].example(), amounts[2 * i + 1].example()});
    support_only(size.example() + least > 0 && (is_constant || most < size.example()));
    size += amounts[2 * i] + amounts[2 * i + 1];
  }
  return {x};
}

/// `shape` for `count` elements, with any -1 worked out.
Sizes completed(Sizes shape, Size count) {
  if (const auto open = std::ranges::find(shape, Size(-1)); open != shape.end()) {
    *open = 1;
    *open = count / count_of(shape);
  }
  require_equal(count_of(shape), count);
  return shape;
}

Shapes reshaped(C call) {
  const Sizes shape =
      has(call, "other") ? tensor(call, "other") : integers(call, has(call, "shape") ? "shape" : "size");
  return {completed(shape, count_of(first(call)))};
}

Shapes flattened(C call) {
  Sizes x = first(call);
  const auto begin = x.begin() + dimension(call, x.size(), "start_dim");
  const auto end = x.begin() + dimension(call, x.size(), "end_dim") + 1;
  return {followed_by(followed_by({x.begin(), begin}, {ir::count_of({begin, end})}), {end, x.end()})};
}

Shapes halved(C call) {
  Sizes x = first(call);
  Size& size = x[dimension(call, x.size())];
  support_only(size.example() % 2 == 0);
  size /= 2;
  return {x};
}

std::map<std::string_view, SizeRule> table() {
  std::map<std::string_view, SizeRule> rules;
  const auto add = [&](const SizeRule& rule, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) rules.emplace(name, rule);
  };
  add(halved, {"glu"});
  add([](C c) { return count_of(tensor(c, "weight")) == 1 ? like_first(c) : by_channel(c); }, {"prelu"});
  for (const auto part : {pointwise_ops, activation_ops}) {
    for (const auto& row : part()) add(elementwise, {row.first});
  }
  add(elementwise, {"copy", "fill"});
  add(like_first,
      {"softmax", "log_softmax", "_softmax", "_log_softmax", "cumsum", "cumprod", "triu", "tril", "flip", "roll"});
  add(like_first, {"clone", "contiguous", "to", "_to_copy", "type_as", "lift_fresh_copy", "zero"});
  add(like_first, {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"});
  add(like_first, {"zeros_like", "ones_like", "full_like"});
  // These may raise errors on their indices too, so whoever defers one checks its other sizes as well.
  add(like_first, {"index_add", "index_copy", "index_put", "scatter", "scatter_add", "scatter_reduce"});
  add(as_asked, {"zeros", "ones", "new_zeros", "new_ones", "new_full"});
  add(reduction, {"sum", "nansum", "mean", "nanmean", "prod", "amax", "amin", "aminmax", "max", "min", "argmax"});
  add(reduction, {"argmin", "any", "all", "count_nonzero", "var", "std", "var_mean", "std_mean", "logsumexp"});
  add(reduction, {"norm", "linalg_vector_norm", "linalg_norm"});
  add([](C c) { return Shapes{reduced(c, elementwise(c).at(0))}; }, {"cosine_similarity"});
  add(trailing_norm, {"layer_norm", "rms_norm"});
  add(by_channel, {"batch_norm", "instance_norm", "group_norm"});
  add(product_of("input", "weight", "bias"), {"linear"});
  add(product_of("self", "other"), {"matmul", "linalg_matmul"});
  add(product_of("self", "mat2"), {"mm", "bmm"});
  add(product_of("self", "vec"), {"mv"});
  add(product_of("self", "tensor"), {"dot"});
  add(product_of("mat1", "mat2", "self"), {"addmm"});
  add(product_of("batch1", "batch2", "self"), {"baddbmm"});
  add([](C c) { return Shapes{followed_by(first(c), tensor(c, "vec2"))}; }, {"outer"});
  add(einsum, {"einsum"});
  add(convolution, {"conv1d", "conv2d", "conv3d", "convolution", "_convolution"});
  add(transposed_convolution, {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"});
  add(sampled_on_grid, {"grid_sampler", "grid_sampler_2d", "grid_sampler_3d"});
  add(pooling(1), {"max_pool1d", "max_pool1d_with_indices", "avg_pool1d"});
  add(pooling(2), {"max_pool2d", "max_pool2d_with_indices", "avg_pool2d"});
  add(pooling(3), {"max_pool3d", "max_pool3d_with_indices", "avg_pool3d"});
  add(resizing(1), {"adaptive_avg_pool1d", "adaptive_max_pool1d", "upsample_nearest1d", "upsample_linear1d"});
  add(resizing(2), {"adaptive_avg_pool2d", "adaptive_max_pool2d", "upsample_nearest2d", "upsample_bilinear2d"});
  add(resizing(3), {"adaptive_avg_pool3d", "adaptive_max_pool3d", "upsample_nearest3d", "upsample_trilinear3d"});
  add(attention, {"scaled_dot_product_attention"});
  add(whole_attention, {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"});
  add(recurrent, {"lstm", "gru", "rnn_tanh", "rnn_relu"});
  add(recurrent_cell, {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"});
  add([](C c) { return Shapes{followed_by(tensor(c, "indices"), {tensor(c, "weight").at(1)})}; }, {"embedding"});
  add([](C c) { return Shapes{followed_by(first(c), integers(c, "num_classes"))}; }, {"one_hot"});
  add([](C c) { return Shapes{tensor(c, "index")}; }, {"gather", "take"});
  add(selected, {"index_select"});
  add(indexed, {"index"});
  add(bags, {"embedding_bag"});
  add(concatenated, {"cat", "concat", "concatenate"});
  add(stacked, {"stack"});
  add(repeated, {"repeat"});
  add(padded, {"pad", "constant_pad_nd"});
  add(reshaped, {"reshape", "reshape_as", "view", "view_as", "_unsafe_view"});
  add(flattened, {"flatten"});
  return rules;
}

}  // namespace
}  // namespace size_rules

const SizeRule* find_size_rule(std::string_view op) {
  static const std::map<std::string_view, SizeRule> rules = size_rules::table();
  const auto row = rules.find(table_name(op));
  return row == rules.end() ? nullptr : &row->second;
}

bool takes_other_kernel(const SizedCall& call) {
  using size_rules::tensor;
  // Padding that only crops is a clone, and the fused kernel of attention needs heads of one size.
  if (size_rules::has(call, "pad"))
    return std::ranges::none_of(size_rules::integers(call, "pad"), [](ir::Size one) { return one.example() > 0; });
  return size_rules::has(call, "query") && tensor(call, "query").back() != tensor(call, "value").back();
}

std::optional<std::vector<ir::Sizes>> result_sizes(const SizeRule& rule, const SizedCall& call) {
  try {
    return rule(call);
  } catch (const std::exception&) {
    // An overload may lack an argument or a dimension that the rule takes for granted, and a size may overflow.
    return std::nullopt;
  }
}

}  // namespace kiln::decompose
