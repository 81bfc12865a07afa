#pragma once

#include <optional>

#include "compiler/ir/value.h"

// The layouts in which products read their weights. A compact file holds them too: see docs/file-format.md.
namespace kiln::ir {

/// Stores b, [batch, k, n], as [batch, n / width, k, width], so that a tile reads one run of memory.
Value to_panels(Value b, std::int64_t width);
/// Views panels as [batch, n, k].
Value by_column(Value panels, Size columns);

/// The format for a matrix of weights, [columns, depth], that may take `encoding`; or nothing where none pays.
/// `channels` is as in `MatMul`.
std::optional<WordFormat> format_for(Encoding encoding, std::int64_t columns, std::int64_t depth,
                                     std::int64_t channels = 0);
constexpr bool has_scales(const WordFormat& format) { return format.encoding >= Encoding::Int8; }
constexpr std::int64_t bits_of(Encoding encoding) {
  return encoding == Encoding::Int4 ? 4 : encoding == Encoding::Int8 ? 8 : 16;
}
constexpr Encoding encoding_of_bits(std::int64_t bits) {
  return bits == 4 ? Encoding::Int4 : bits == 8 ? Encoding::Int8 : Encoding::BFloat16;
}
/// A group's first word holds its scale, if it has one.
std::int64_t words_in_group(const WordFormat& format);

/// From float32 weights, [batch, n, k], to panels of words.
Value encode(Value weights, const WordFormat& format, std::int64_t width);
/// The reverse, for a batch of 1. Gives [n, k].
Value decode(Value panels, const WordFormat& format, Size columns, Size depth);

/// Floats as bytes of at most 127 in size, four to a word, and the scale that each group of them shares.
struct ScaledBytes {
  Value words;
  Value scales;
};
/// The groups run along the last dimension. One with a NaN or an infinity gets it as its scale.
ScaledBytes scaled_bytes(Value groups);

/// Floats as words of two bfloat16s, half as many along `dim`: its first half beside its second. Where the halves
/// share the middle element, one of a product's factors must take it `once`.
Value pairs_along(Value x, std::int64_t dim, bool once);

/// The values that `pairs_along` would give it, as floats. A CPU without a dot for pairs gets the same results so.
Value rounded_as_pairs(Value x);

/// `x` with zeros after its last dimension, up to a multiple of `multiple`.
Value pad_to_multiple(Value x, std::int64_t multiple);

constexpr std::int64_t kHighHalf = -(1 << 16);

}  // namespace kiln::ir
