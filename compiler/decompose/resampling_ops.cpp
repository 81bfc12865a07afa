#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// One dimension of a resize. Eager finds its source positions in the image's dtype, and rounding decides which pixel
/// is nearest, so the arithmetic here follows it step for step.
struct Resize {
  std::int64_t dim;
  Size from;
  Size to;
  /// The step in the source for one in the result.
  Value ratio;
};

using Resampler = std::function<Value(Value, const Resize&, const OpCall&)>;

Value quotient_of(Value x, Size dividend, Size divisor) { return value_of(x.graph(), dividend, x.dtype()) / divisor; }

Decomposition resampling(const std::vector<std::string_view>& scale_names, const Resampler& along) {
  return [=](OpCall& c) {
    Value x = c.tensor(c.has("input") ? "input" : "self");
    support_only(x.dtype() == DType::Float32);
    for (std::int64_t i = std::ssize(scale_names); i-- > 0;) {
      const std::int64_t dim = i + 2;
      const Size from = x.size(dim);
      const Size to = c.result_shape()[dim];
      const double scale = c.has("scale_factors")  ? c.reals("scale_factors").at(i)
                           : c.has(scale_names[i]) ? c.real(scale_names[i])
                                                   : 0;
      const Resize resize{dim, from, to,
                          scale > 0 ? constant(x.graph(), 1 / scale, x.dtype()) : quotient_of(x, from, to)};
      // Where the sizes are equal or double, some of eager's kernels go by the scale that was given and some do not.
      for (const std::int64_t times : {1, 2}) {
        support_only(scale == 0 || scale == static_cast<double>(times) || to < times * from || to > times * from);
      }
      x = along(x, resize, c);
    }
    return x;
  };
}

Value result_positions(Value x, const Resize& resize) { return cast(iota(x.graph(), {resize.to}), x.dtype()); }

Value nearest(Value x, const Resize& resize, const OpCall& /*call*/) {
  if (resize.to == resize.from) return x;
  return index_select(x, resize.dim, cast(result_positions(x, resize) * resize.ratio, DType::Int64));
}

Value linear_between(Value x, const Resize& resize, const OpCall& call) {
  // Eager still weighs each element by 1 and by 0, which makes NaN of an infinity.
  if (resize.to == resize.from) return mul_add(x, 0, x);
  Value source = result_positions(x, resize);
  if (call.flag("align_corners")) {
    source = source * quotient_of(x, resize.from - 1, max(resize.to - 1, 1));
  } else {
    source = maximum(mul_add(source + 0.5, resize.ratio, -0.5), 0);
  }
  const Value low = minimum(cast(source, DType::Int64), resize.from - 1);
  Sizes along(x.shape().size(), 1);
  along[resize.dim] = resize.to;
  const Value weight = reshape(clamp(source - cast(low, x.dtype()), 0, 1), along);
  return mul_add(index_select(x, resize.dim, low + 1), weight, index_select(x, resize.dim, low) * (1 - weight));
}

/// Where a coordinate from -1 to 1 falls among `size` pixels, once the padding mode has brought it inside.
Value pixel_position(Value coordinate, Size size, const OpCall& call) {
  constexpr std::int64_t kZeros = 0;
  constexpr std::int64_t kReflection = 2;
  const bool aligns = call.flag("align_corners");
  const Value span = value_of(coordinate.graph(), aligns ? size - 1 : size, coordinate.dtype());
  const double edge = aligns ? 0 : -0.5;
  Value inside = (coordinate + 1) * (span / 2);
  if (call.integer("padding_mode") == kZeros) return inside + edge;
  if (call.integer("padding_mode") == kReflection) {
    const Value period = maximum(span * 2, 1);
    inside = abs(inside) - apply(ScalarOp::Floor, abs(inside) / period) * period;
    inside = minimum(inside, period - inside);
  }
  return clamp(inside + edge, 0, value_of(coordinate.graph(), size - 1, coordinate.dtype()));
}

/// The linear mode alone. In the nearest, rounding would decide which pixel is read.
Results grid_sample(OpCall& call) {
  const Value image = floating(call.tensor("input"));
  const Value grid = call.tensor("grid");
  support_only(call.integer("interpolation_mode") == 0 && grid.dtype() == image.dtype());
  // Eager's kernels differ among themselves in what they make of coordinates that are not finite or overflow.
  constexpr double kFarthest = 1e6;
  call.require(less(abs(grid), kFarthest));

  const std::int64_t rank = image.rank() - 2;
  std::vector<Value> positions;
  positions.reserve(rank);
  for (std::int64_t d = 0; d < rank; ++d)
    positions.push_back(unsqueeze(pixel_position(select(grid, -1, rank - 1 - d), image.size(d + 2), call), 1));
  Dims kept(image.rank(), -1);
  kept[0] = 0;
  kept[1] = 1;
  std::optional<Value> total;
  for (std::int64_t corner = 0; corner < 1 << rank; ++corner) {
    std::vector<Value> indices;
    Value weight = constant(image.graph(), 1.0, image.dtype());
    Value is_inside = equal(weight, 1);
    for (std::int64_t d = 0; d < rank; ++d) {
      const Value low = apply(ScalarOp::Floor, positions[d]);
      const bool is_high = (corner >> d & 1) != 0;
      const Value pixel = is_high ? low + 1 : low;
      const Value last = value_of(image.graph(), image.size(d + 2) - 1, image.dtype());
      weight = weight * (is_high ? positions[d] - low : low + 1 - positions[d]);
      is_inside = is_inside & less_equal(0, pixel) & less_equal(pixel, last);
      indices.push_back(cast(clamp(pixel, 0, last), DType::Int64));
    }
    const Value term =
        where(is_inside, gather(image, dims_from(2, image.rank()), indices, call.result_shape(), kept), 0);
    total = total ? mul_add(term, weight, *total) : term * weight;
  }
  return total.value();
}

}  // namespace

OpTable resampling_ops() {
  return {
      {"grid_sampler", grid_sample},
      {"grid_sampler_2d", grid_sample},
      {"grid_sampler_3d", grid_sample},
      {"upsample_nearest1d", resampling({"scales"}, nearest)},
      {"upsample_nearest2d", resampling({"scales_h", "scales_w"}, nearest)},
      {"upsample_nearest3d", resampling({"scales_d", "scales_h", "scales_w"}, nearest)},
      {"upsample_linear1d", resampling({"scales"}, linear_between)},
      {"upsample_bilinear2d", resampling({"scales_h", "scales_w"}, linear_between)},
      {"upsample_trilinear3d", resampling({"scales_d", "scales_h", "scales_w"}, linear_between)},
  };
}

}  // namespace kiln::decompose
