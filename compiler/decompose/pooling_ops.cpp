#include <algorithm>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

Shape pooled_sizes(const OpCall& call, std::int64_t rank) {
  return {call.result_shape().end() - rank, call.result_shape().end()};
}

/// The recorded size of the result stands in for `ceil_mode`.
Windows pooling_windows(const OpCall& call, std::int64_t rank) {
  const Shape kernel = call.integers("kernel_size", rank);
  return {kernel, call.integers("stride").empty() ? kernel : call.integers("stride", rank),
          call.has("dilation") ? call.integers("dilation", rank) : Shape(rank, 1), pooled_sizes(call, rank)};
}

/// The windows over `x`'s last dimensions, with `fill` wherever they reach past it.
Value padded_windows(Value x, const Windows& windows, const Shape& padding, double fill) {
  const std::int64_t first = x.rank() - std::ssize(padding);
  Shape before(x.shape().size(), 0);
  Shape after = before;
  for (std::int64_t d = 0; d < std::ssize(padding); ++d) {
    const std::int64_t needed =
        (windows.positions[d] - 1) * windows.stride[d] + windows.dilation[d] * (windows.kernel[d] - 1) + 1;
    before[first + d] = padding[d];
    after[first + d] = std::max<std::int64_t>(needed - padding[d] - x.size(first + d), 0);
  }
  return windows_of(pad(x, before, after, fill), first, windows);
}

Decomposition max_pool(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value x = floating(c.self());
    const Value windows = padded_windows(x, pooling_windows(c, rank), c.integers("padding", rank), -kInfinity);
    return reduce(ScalarOp::Max, windows, dims_from(x.rank(), windows.rank()));
  };
}

/// How many elements each window averages: those inside the image, or inside its padding too.
Value window_sizes(const OpCall& call, Value x, const Windows& windows, const Shape& padding) {
  Value count = constant(x.graph(), std::int64_t{1}, DType::Int64);
  for (std::int64_t d = 0; d < std::ssize(padding); ++d) {
    const std::int64_t margin = call.flag("count_include_pad") ? padding[d] : 0;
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
    const Shape padding = c.integers("padding", rank);
    const Value total =
        reshape(sum(padded_windows(x, windows, padding, 0), dims_from(x.rank(), x.rank() + rank)), c.result_shape());
    return total / (c.has("divisor_override") ? c.operand("divisor_override", x.dtype())
                                              : window_sizes(c, x, windows, padding));
  };
}

/// Covers windows of one size, which is what a size that divides the input's gives.
Decomposition adaptive_average_pool(std::int64_t rank) {
  return [rank](OpCall& c) {
    const Value x = c.self();
    Windows windows{{}, {}, Shape(rank, 1), pooled_sizes(c, rank)};
    for (std::int64_t d = 0; d < rank; ++d) {
      support_only(x.size(d - rank) % windows.positions[d] == 0);
      windows.kernel.push_back(x.size(d - rank) / windows.positions[d]);
    }
    windows.stride = windows.kernel;
    return mean(windows_of(x, x.rank() - rank, windows), dims_from(x.rank(), x.rank() + rank));
  };
}

}  // namespace

OpTable pooling_ops() {
  return {
      {"max_pool1d", max_pool(1)},
      {"max_pool2d", max_pool(2)},
      {"max_pool3d", max_pool(3)},
      {"avg_pool1d", average_pool(1)},
      {"avg_pool2d", average_pool(2)},
      {"avg_pool3d", average_pool(3)},
      {"adaptive_avg_pool1d", adaptive_average_pool(1)},
      {"adaptive_avg_pool2d", adaptive_average_pool(2)},
      {"adaptive_avg_pool3d", adaptive_average_pool(3)},
  };
}

}  // namespace kiln::decompose
