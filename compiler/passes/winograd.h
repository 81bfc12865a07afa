#pragma once

#include "compiler/passes/layers.h"

// Winograd's F(m x m, 3 x 3) makes an m x m tile of a convolution's output from (m + 2)^2 products for each pair of
// channels, instead of 9 m^2. In return the weights grow by (m + 2)^2 / 9, and inputs and outputs must be transformed.
namespace kiln::passes {

/// The `m` that makes a 3 x 3 convolution of stride 1 fastest: 2 or 4, or 0 where the plain method is.
/// The output's `shape` is [batch, height, width, channels].
std::int64_t winograd_tile(const Sizes& shape, std::int64_t input_channels, const Tuning& tuning);

struct Winograd {
  /// Channels-last, in whole tiles.
  Value output;
  /// Whether a value has spoiled outputs that do not depend on it: a NaN, an infinity, or one so far above its
  /// neighbours that its rounding error swamps them.
  Value is_spoiled;
};

/// `image` is [batch, height, width, channels], padded to whole tiles and 2 more, and `weight` is [out, in, 3, 3].
/// `positions` is the height and width of the outputs that count.
Winograd winograd_convolution(Value image, Value weight, std::int64_t tile, const Sizes& positions,
                              const ir::Target& target);

}  // namespace kiln::passes
