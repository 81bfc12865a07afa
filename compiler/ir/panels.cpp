#include "compiler/ir/panels.h"

#include <cfloat>
#include <cmath>
#include <utility>

#include "compiler/ir/target.h"

namespace kiln::ir {
namespace {

using enum ScalarOp;

/// A matrix this many times wider than deep picks from a vocabulary, and its errors go straight into the choice.
constexpr std::int64_t kVocabularyRatio = 16;
constexpr std::int64_t kShortestGroup = 16;
constexpr std::int64_t kFewestColumns = 8;

Value shifted_left(Value x, Operand count) { return pointwise(ShiftLeft, {x, count}); }
Value masked(Value x, std::int64_t mask) { return pointwise(And, {x, mask}); }

Value split_last(Value x, std::int64_t inner) { return split_dim(x, x.rank() - 1, x.size(-1) / inner); }

/// The low bits of the integer nearest to `x * factor + offset`, which adding 1.5 * 2^23 leaves at the mantissa's end.
Value rounded_bits(Value x, Value factor, double offset, std::int64_t mask) {
  return masked(bits(mul_add(x, factor, 0x1.8p23 + offset)), mask);
}

Value inverse_or_zero(Value scale) { return where(less(scale, FLT_MIN), 0, 1 / scale); }

Value as_words(Value bytes) {
  const Value fours = split_last(bytes, 4);
  Value words = select(fours, -1, 0);
  for (std::int64_t i = 1; i < 4; ++i) words = words | shifted_left(select(fours, -1, i), 8 * i);
  return words;
}

Value as_bfloat16(Value x) { return cast(cast(x, DType::BFloat16), DType::Float32); }

/// Both are bfloat16 values.
Value as_pair(Value low, Value high) { return masked(pointwise(ShiftRight, {bits(low), 16}), 0xffff) | bits(high); }

ScaledBytes offset_bytes(Value groups, double offset) {
  // As integers, sizes keep their order, and a NaN comes last.
  const Value scales = bits(reduce(Max, masked(bits(groups), INT32_MAX), {-1})) * (1.0 / 127);
  return {as_words(rounded_bits(groups, inverse_or_zero(scales), offset, 255)), scales};
}

Value encode_bytes(Value groups) {
  const auto [words, scales] = offset_bytes(groups, 128);
  return concat({bits(scales), words}, -1);
}

/// The offset and the scale of a group's 16 levels: the least-squares line through levels that just clip its extremes.
std::pair<Value, Value> fit_levels(Value groups) {
  constexpr double kClipped = 0.35;
  const auto total = [](Value x) { return reduce(Add, x, {-1}); };
  const Value least = reduce(Min, groups, {-1});
  const Value above = groups - least;
  const Value inverse_step = inverse_or_zero(reduce(Max, above, {-1}) * (1 / (15 + 2 * kClipped)));
  const Value levels = (mul_add(above, inverse_step, -kClipped) + 0x1.8p23) - 0x1.8p23;
  const Value mean_level = total(levels) / groups.size(-1);
  const Value centred = levels - mean_level;
  const Value scales = as_bfloat16(abs(total(centred * above) * inverse_or_zero(total(centred * centred))));
  return {as_bfloat16(least + (total(above) / groups.size(-1) - scales * mean_level)), scales};
}

/// A group's first half goes into the low halves of its bytes.
Value encode_nibbles(Value groups) {
  const std::pair<Value, Value> line = fit_levels(groups);
  const Value offsets = line.first;
  const Value scales = line.second;
  const Size half = groups.size(-1) / 2;
  const auto levels = [&](Size first) {
    const Value above = minimum(maximum(slice(groups, -1, first, half) - offsets, 0), scales * 15);
    return rounded_bits(above, inverse_or_zero(scales), 0, 15);
  };
  return concat({as_pair(offsets, scales), as_words(levels(0) | shifted_left(levels(half), 4))}, -1);
}

}  // namespace

Value to_panels(Value b, std::int64_t width) {
  const Size batch = b.size(0);
  const Size depth = b.size(1);
  const std::int64_t whole = b.size(2).fixed() / width;
  const std::int64_t rest = b.size(2).fixed() % width;
  const Placement panels = Placement::row_major({batch, ceil_div(b.size(2), width), depth, width});

  Assemble op;
  std::vector<Value> operands;
  const auto place = [&](Value piece, Size offset) {
    op.pieces.push_back({piece.shape(), panels.strides, offset});
    operands.push_back(piece);
  };
  if (whole > 0) place(transpose(reshape(slice(b, 2, 0, whole * width), {batch, depth, whole, width}), 1, 2), 0);
  if (rest > 0) {
    const Size last = whole * panels.strides[1];
    place(unsqueeze(slice(b, 2, whole * width, rest), 1), last);
    place(constant(b.graph(), 0.0, b.dtype(), {batch, 1, depth, width - rest}), last + rest);
  }
  return make(std::move(op), panels.sizes, operands);
}

Value by_column(Value panels, Size columns) {
  const Sizes shape{panels.size(0), panels.size(1) * panels.size(3), panels.size(2)};
  return slice(reshape(transpose(panels, 2, 3), shape), 1, 0, columns);
}

std::optional<WordFormat> format_for(Encoding encoding, std::int64_t columns, std::int64_t depth,
                                     std::int64_t channels) {
  if (encoding < Encoding::LosslessBFloat16 || depth < kShortestGroup || columns < kFewestColumns) return std::nullopt;
  if (encoding < Encoding::Int8) return channels % 2 == 0 ? std::optional(WordFormat{encoding, 2}) : std::nullopt;
  if (channels > 0 || columns >= kVocabularyRatio * depth) encoding = Encoding::Int8;

  const std::int64_t longest = encoding == Encoding::Int8 ? 64 : 32;
  const std::int64_t in_word = encoding == Encoding::Int8 ? 4 : 8;
  if (channels == 0) return WordFormat{encoding, round_up(ceil_div(depth, ceil_div(depth, longest)), in_word)};
  for (std::int64_t group = longest; group >= kShortestGroup; group -= in_word) {
    if (channels % group == 0) return WordFormat{encoding, group};
  }
  return std::nullopt;
}

std::int64_t words_in_group(const WordFormat& format) {
  return has_scales(format) ? 1 + format.group / (format.encoding == Encoding::Int8 ? 4 : 8) : 1;
}

Value pad_to_multiple(Value x, std::int64_t multiple) {
  Sizes after(x.rank(), 0);
  after.back() = round_up(x.size(-1), multiple) - x.size(-1);
  return pad(x, Sizes(x.rank(), 0), after, 0.0);
}

Value pairs_along(Value x, std::int64_t dim, bool once) {
  const Size half = ceil_div(x.size(dim), 2);
  const Size shared = 2 * half - x.size(dim);
  Value second = slice(x, dim, half - shared, half);
  if (once && shared != 0) second = where(less(index_along(x.graph(), second.shape(), x.dim(dim)), shared), 0, second);
  return as_pair(rounded_as_pairs(slice(x, dim, 0, half)), rounded_as_pairs(second));
}

Value rounded_as_pairs(Value x) {
  // Halves round up, which is quicker than to the even neighbour. A NaN must not carry into the sign.
  return bits(masked(bits(where(is_nan(x), double{NAN}, x)) + 0x8000, kHighHalf));
}

ScaledBytes scaled_bytes(Value groups) { return offset_bytes(groups, 0); }

Value encode(Value weights, const WordFormat& format, std::int64_t width) {
  const Value groups = split_last(pad_to_multiple(weights, format.group), format.group);
  const auto rounded = [&](std::int64_t i) {
    return is_lossless(format.encoding) ? select(groups, -1, i) : as_bfloat16(select(groups, -1, i));
  };
  const Value words = format.encoding == Encoding::Int8   ? encode_bytes(groups)
                      : format.encoding == Encoding::Int4 ? encode_nibbles(groups)
                                                          : as_pair(rounded(0), rounded(1));
  const Sizes shape{weights.size(0), weights.size(1), groups.size(2) * words_in_group(format)};
  return to_panels(transpose(reshape(words, shape), 1, 2), width);
}

Value decode(Value panels, const WordFormat& format, Size columns, Size depth) {
  const Size groups = ceil_div(depth, format.group);
  const std::int64_t count = words_in_group(format);
  const Value words = reshape(by_column(panels, columns), {columns, groups, 1, count, 1});
  const auto steps = [&](const Sizes& shape, std::int64_t step) {
    return cast(iota(panels.graph(), shape), DType::Int32) * step;
  };
  const auto weights = [&] {
    if (!has_scales(format)) return bits(masked(shifted_left(words, 16 - steps({2}, 16)), kHighHalf));
    const bool is_int4 = format.encoding == Encoding::Int4;
    const Value shifts = steps({is_int4 ? 2 : 1, 1, 1}, 4) + steps({4}, 8);
    const Value fields = pointwise(ShiftRight, {slice(words, 3, 1, count - 1), shifts});
    const Value levels = cast(masked(fields, is_int4 ? 15 : 255), DType::Float32);
    const Value scales = broadcast_to(slice(words, 3, 0, 1), levels.shape());
    return is_int4 ? mul_add(levels, bits(masked(scales, kHighHalf)), bits(shifted_left(scales, 16)))
                   : (levels - 128) * bits(scales);
  }();
  return slice(reshape(weights, {columns, groups * format.group}), 1, 0, depth);
}

}  // namespace kiln::ir
