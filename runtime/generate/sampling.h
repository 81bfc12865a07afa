#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBody.h>
#include <kiln/generator.h>

#include <cstdint>
#include <optional>
#include <span>

#include "serialize/program/state.h"

namespace kiln::generate {

/// Rows of float32 scores, with minus infinity for the least likely tokens that together have at most `1 - top_p` of
/// the probability. It sorts only the tokens that might stay.
at::Tensor keep_top_p(const at::Tensor& scores, double top_p, std::int64_t fewest_kept);

/// Chooses the tokens of one reply. It draws the random numbers that transformers does, so one seed gives both the
/// same.
class Sampler {
 public:
  /// Throws `Error` for an option that is out of range.
  Sampler(serialize::Generation saved, const GenerationOptions& options);

  [[nodiscard]] const serialize::Generation& settings() const { return settings_; }
  [[nodiscard]] bool stops_at(std::int64_t token) const;
  /// The last `generated` of the `earlier` tokens are the reply so far.
  std::int64_t choose(const at::Tensor& logits, std::span<const std::int64_t> earlier, std::int64_t generated);

 private:
  serialize::Generation settings_;
  std::optional<at::Generator> generator_;
};

}  // namespace kiln::generate
