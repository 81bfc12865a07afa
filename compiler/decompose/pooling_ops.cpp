#include <algorithm>
#include <limits>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"
#include "compiler/decompose/unpooling.h"

namespace kiln::decompose {
namespace {

using ir::Windows;

constexpr std::int64_t kNoPlace = std::numeric_limits<std::int32_t>::max();

Sizes pooled_sizes(const OpCall& call, std::int64_t rank) {
  return {call.result_shape().end() - rank, call.result_shape().end()};
}

/// The recorded size of the result stands in for `ceil_mode`.
Windows pooling_windows(const OpCall& call, std::int64_t rank) {
  const Sizes& pooled = call.has("grad_output") ? call.shape_of("grad_output") : call.result_shape();
  const Sizes kernel = call.sizes("kernel_size", rank);
  return {kernel,
          call.sizes("stride").empty() ? kernel : call.sizes("stride", rank),
          call.has("dilation") ? call.sizes("dilation", rank) : Sizes(rank, 1),
          {pooled.end() - rank, pooled.end()}};
}

/// The windows over `x`'s last dimensions, with `fill` wherever they reach past it.
Value padded_windows(Value x, const Windows& windows, const Sizes& padding, ir::Number fill) {
  const std::int64_t first = x.rank() - std::ssize(padding);
  Sizes before(x.shape().size(), 0);
  Sizes after = before;
  for (std::int64_t d = 0; d < std::ssize(padding); ++d) {
    before[first + d] = padding[d];
    after[first + d] = overhang(windows, d, padding[d], x.size(first + d));
  }
  return windows_of(pad(x, before, after, fill), first, windows);
}

/// Each element's place among `x`'s last `rank` dimensions.
Value places_in_plane(Value x, std::int64_t rank) {
  const Sizes plane(x.shape().end() - rank, x.shape().end());
  support_only(count_of(plane) < kNoPlace);
  return cast(iota(x.graph(), plane), DType::Int32);
}

/// The largest of each window and its place: the first of equals, but the last of several NaNs, as in eager.
Results largest_with_place(Value windows, Value places, std::int64_t rank) {
  const Dims dims = dims_from(windows.rank() - rank, windows.rank());
  const Value largest = reduce(ScalarOp::Max, windows, dims);
  const Value first = reduce(ScalarOp::Min, where(equal(windows, largest), places, kNoPlace), dims);
  return {largest, where(is_nan(largest), reduce(ScalarOp::Max, where(is_nan(windows), places, 0), dims), first)};
}

Decomposition max_pool(std::int64_t rank, bool with_indices = false) {
  return [=](OpCall& c) -> Results {
    const Value x = floating(c.self());
    const Windows shape = pooling_windows(c, rank);
    const Sizes padding = c.sizes("padding", rank);
    const Value windows = padded_windows(x, shape, padding, -kInfinity);
    if (!with_indices) return reduce(ScalarOp::Max, windows, dims_from(x.rank(), windows.rank()));
    // A dilated window can miss the image, and then has no place to give.
    support_only(shape.dilation == Sizes(rank, 1) || padding == Sizes(rank, 0));
    return largest_with_place(windows, padded_windows(places_in_plane(x, rank), shape, padding, kNoPlace), rank);
  };
}

/// How many elements each window averages: those inside the image, or inside its padding too.
Value divisor_of(const OpCall& call, Value x, const Windows& windows, const Sizes& padding) {
  if (call.has("divisor_override")) return call.operand("divisor_override", x.dtype());
  Value count = constant(x.graph(), std::int64_t{1}, DType::Int64);
  for (std::int64_t d = 0; d < std::ssize(padding); ++d) {
    const Size margin = call.flag("count_include_pad") ? padding[d] : 0;
    const Value start = iota(x.graph(), {windows.positions[d]}) * windows.stride[d] - padding[d];
    const Value end = minimum(start + windows.kernel[d], x.size(d - std::ssize(padding)) + margin);
    count = unsqueeze(count, -1) * (end - maximum(start, -margin));
  }
  return cast(count, x.dtype());
}

Decomposition average_pool(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value x = floating(c.self());
    const Windows windows = pooling_windows(c, rank);
    const Sizes padding = c.sizes("padding", rank);
    const Value total =
        reshape(sum(padded_windows(x, windows, padding, 0.0), dims_from(x.rank(), x.rank() + rank)), c.result_shape());
    return total / divisor_of(c, x, windows, padding);
  };
}

/// Adaptive pooling's windows along one dimension, which may differ in length.
struct AdaptiveSpans {
  Size longest;
  Value starts;
  Value ends;
};

AdaptiveSpans adaptive_spans(ir::Graph& graph, Size from, Size to) {
  Size longest = from % to == 0 ? from / to : ceil_div(from, to) + 1;
  if (from.is_constant() && to.is_constant()) {
    longest = 0;
    for (std::int64_t i = 0; i < to; ++i) longest = max(longest, ceil_div((i + 1) * from, to) - i * from / to);
  }
  const Value position = iota(graph, {to, 1});
  return {longest, position * from / to, (position * from + (from + to - 1)) / to};
}

bool divides_evenly(Value x, const Sizes& sizes) {
  return std::equal(sizes.rbegin(), sizes.rend(), x.shape().rbegin(),
                    [](Size to, Size from) { return from % to == 0; });
}

/// Laid out as by `windows_of`. A short window is filled up with zeros, or else with copies of its last element.
Value adaptive_windows(Value x, const Sizes& sizes, bool with_zeros) {
  const std::int64_t first = x.rank() - std::ssize(sizes);
  const bool is_even = divides_evenly(x, sizes);
  Windows windows{{}, {}, Sizes(sizes.size(), 1), sizes};
  for (std::int64_t d = 0; d < std::ssize(sizes); ++d) {
    const AdaptiveSpans spans = adaptive_spans(x.graph(), x.size(first + d), sizes[d]);
    windows.kernel.push_back(spans.longest);
    if (is_even) continue;
    const Value wanted = spans.starts + iota(x.graph(), {spans.longest});
    x = index_select(x, first + d, minimum(wanted, spans.ends - 1));
    Sizes along(sizes.size() - d, 1);
    along.front() = wanted.count();
    if (with_zeros) x = where(reshape(less(wanted, spans.ends), along), x, 0);
  }
  windows.stride = windows.kernel;
  return windows_of(x, first, windows);
}

Decomposition adaptive_average_pool(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value x = floating(c.self());
    const Sizes sizes = pooled_sizes(c, rank);
    const Dims dims = dims_from(x.rank(), x.rank() + rank);
    const Value windows = adaptive_windows(x, sizes, true);
    if (divides_evenly(x, sizes)) return mean(windows, dims);
    Value count = constant(x.graph(), std::int64_t{1}, DType::Int64);
    for (std::int64_t d = 0; d < rank; ++d) {
      const AdaptiveSpans spans = adaptive_spans(x.graph(), x.size(d - rank), sizes[d]);
      count = unsqueeze(count, -1) * reshape(spans.ends - spans.starts, {sizes[d]});
    }
    return reshape(sum(windows, dims), c.result_shape()) / cast(count, x.dtype());
  };
}

Decomposition adaptive_max_pool(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value x = floating(c.self());
    const Sizes sizes = pooled_sizes(c, rank);
    return largest_with_place(adaptive_windows(x, sizes, false),
                              adaptive_windows(places_in_plane(x, rank), sizes, false), rank);
  };
}

Decomposition max_pool_gradient(std::int64_t rank) {
  return [rank](OpCall& c) {
    support_only(count_of(c.result_shape()) < kNoPlace);
    const Unpooling back(c, pooling_windows(c, rank), c.sizes("padding", rank));
    const Value chosen = back.by_input(c.operand("indices", DType::Int32), std::int64_t{-1});
    return back.gathered(where(equal(chosen, back.places()), back.by_input(floating(c.tensor("grad_output")), 0.0), 0));
  };
}

Decomposition average_pool_gradient(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value x = floating(c.self());
    const Windows windows = pooling_windows(c, rank);
    const Sizes padding = c.sizes("padding", rank);
    const Value share = c.operand("grad_output", x.dtype()) / divisor_of(c, x, windows, padding);
    const Unpooling back(c, windows, padding);
    return back.gathered(where(back.is_covered(), back.by_input(share, 0.0), 0));
  };
}

Decomposition adaptive_average_pool_gradient(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value gradient = floating(c.tensor("grad_output"));
    Windows windows{{}, {}, Sizes(rank, 1), {gradient.shape().end() - rank, gradient.shape().end()}};
    support_only(divides_evenly(c.self(), windows.positions));
    for (std::int64_t d = 0; d < rank; ++d) windows.kernel.push_back(c.self().size(d - rank) / windows.positions[d]);
    windows.stride = windows.kernel;
    const Unpooling back(c, windows, Sizes(rank, 0));
    return back.gathered(back.by_input(gradient / count_of(windows.kernel), 0.0));
  };
}

/// `torch.nn.functional.unfold`.
Results image_to_columns(OpCall& call) {
  const Value x = call.self().rank() == 3 ? unsqueeze(call.self(), 0) : call.self();
  const Sizes padding = call.sizes("padding", 2);
  Windows windows{call.sizes("kernel_size", 2), call.sizes("stride", 2), call.sizes("dilation", 2), {}};
  for (std::int64_t d = 0; d < 2; ++d) {
    const Size reach = windows.dilation[d] * (windows.kernel[d] - 1);
    windows.positions.push_back((x.size(d + 2) + 2 * padding[d] - reach - 1) / windows.stride[d] + 1);
  }
  return reshape(permute(padded_windows(x, windows, padding, 0.0), {0, 1, 4, 5, 2, 3}), call.result_shape());
}

}  // namespace

OpTable pooling_ops() {
  return {
      {"max_pool1d", max_pool(1)},
      {"max_pool2d", max_pool(2)},
      {"max_pool3d", max_pool(3)},
      {"max_pool1d_with_indices", max_pool(1, true)},
      {"max_pool2d_with_indices", max_pool(2, true)},
      {"max_pool3d_with_indices", max_pool(3, true)},
      {"avg_pool1d", average_pool(1)},
      {"avg_pool2d", average_pool(2)},
      {"avg_pool3d", average_pool(3)},
      {"adaptive_avg_pool1d", adaptive_average_pool(1)},
      {"adaptive_avg_pool2d", adaptive_average_pool(2)},
      {"adaptive_avg_pool3d", adaptive_average_pool(3)},
      {"adaptive_max_pool1d", adaptive_max_pool(1)},
      {"adaptive_max_pool2d", adaptive_max_pool(2)},
      {"adaptive_max_pool3d", adaptive_max_pool(3)},
      {"_adaptive_avg_pool2d", adaptive_average_pool(2)},
      {"_adaptive_avg_pool3d", adaptive_average_pool(3)},
      {"max_pool2d_with_indices_backward", max_pool_gradient(2)},
      {"max_pool3d_with_indices_backward", max_pool_gradient(3)},
      {"avg_pool2d_backward", average_pool_gradient(2)},
      {"avg_pool3d_backward", average_pool_gradient(3)},
      {"_adaptive_avg_pool2d_backward", adaptive_average_pool_gradient(2)},
      {"_adaptive_avg_pool3d_backward", adaptive_average_pool_gradient(3)},
      {"im2col", image_to_columns},
  };
}

}  // namespace kiln::decompose
