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

}  // namespace

OpTable resampling_ops() {
  return {
      {"upsample_nearest1d", resampling({"scales"}, nearest)},
      {"upsample_nearest2d", resampling({"scales_h", "scales_w"}, nearest)},
      {"upsample_nearest3d", resampling({"scales_d", "scales_h", "scales_w"}, nearest)},
      {"upsample_linear1d", resampling({"scales"}, linear_between)},
      {"upsample_bilinear2d", resampling({"scales_h", "scales_w"}, linear_between)},
      {"upsample_trilinear3d", resampling({"scales_d", "scales_h", "scales_w"}, linear_between)},
  };
}

}  // namespace kiln::decompose
