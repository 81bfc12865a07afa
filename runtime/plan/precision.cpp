#include "runtime/plan/precision.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "runtime/support/fork_safety.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

/// Weights that fit in a cache are read faster than they could be widened.
constexpr std::size_t kBytesWorthHalving = 32 << 20;
constexpr std::size_t kSmallestMatrixBytes = 32 << 10;
constexpr std::size_t kSampledValues = 256;

thread_local PrecisionTrial* current_trial = nullptr;

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_alias_of(b)) return false;
  const auto first = support::bytes_of(a);
  const auto second = support::bytes_of(b);
  return first.data() < second.data() + second.size() && second.data() < first.data() + first.size();
}

std::span<const float> values_of(const at::Tensor& weight) {
  return {weight.const_data_ptr<float>(), static_cast<std::size_t>(weight.numel())};
}

std::uint32_t lost_in_bfloat16(float value) { return std::bit_cast<std::uint32_t>(value) & 0xffff; }

std::uint32_t lost_in_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const float size = std::abs(value);
  // The last place of 0.5 is that of the least float16.
  const auto is_too_fine = static_cast<std::uint32_t>((size + 0.5F) - 0.5F != size);
  return (bits & 0x1fff) | (is_too_fine & static_cast<std::uint32_t>(size < 0.5F)) |
         static_cast<std::uint32_t>(size >= 0x1p16F);
}

template <std::uint32_t (*lost)(float)>
bool loses_nothing(std::span<const float> values) {
  std::uint32_t seen = 0;
#pragma omp simd reduction(| : seen)
  // NOLINTNEXTLINE(modernize-loop-convert): OpenMP takes no other form.
  for (std::size_t i = 0; i < values.size(); ++i) seen |= lost(values[i]);
  return seen == 0;
}

ir::Encoding likely_lossless(const at::Tensor& weight) {
  using enum ir::Encoding;
  if (weight.scalar_type() != at::kFloat || weight.dim() != 2 || weight.nbytes() < kSmallestMatrixBytes ||
      !weight.is_non_overlapping_and_dense())
    return None;
  const auto values = values_of(weight);
  std::vector<float> sample;
  for (std::size_t i = 0; i < values.size(); i += values.size() / kSampledValues + 1) sample.push_back(values[i]);
  // Zeros are a weight that has yet to be trained.
  if (std::ranges::count(sample, 0.0F) == std::ssize(sample)) return None;
  return loses_nothing<lost_in_bfloat16>(sample)  ? LosslessBFloat16
         : loses_nothing<lost_in_float16>(sample) ? LosslessFloat16
                                                  : None;
}

}  // namespace

ir::Encoding encoding_of(Precision precision) {
  using enum ir::Encoding;
  return std::array{None, BFloat16, Int8, Int4}.at(static_cast<std::size_t>(precision));
}

bool fits(const at::Tensor& weight, ir::Encoding encoding) {
  return encoding == ir::Encoding::LosslessFloat16 ? loses_nothing<lost_in_float16>(values_of(weight))
                                                   : loses_nothing<lost_in_bfloat16>(values_of(weight));
}

void SparedWeights::assign(std::span<const at::Tensor> weights) {
  decltype(weights_) weak;
  for (const at::Tensor& weight : weights) weak.emplace_back(weight.getIntrusivePtr());
  const auto lock = support::brief_lock(this);
  weights_.swap(weak);
}

bool SparedWeights::has(const at::Tensor& tensor) const {
  const auto weights = [&] {
    const auto lock = support::brief_lock(this);
    return weights_;
  }();
  return std::ranges::any_of(weights, [&](const auto& weak) {
    const at::Tensor weight(weak.lock());
    return weight.defined() && overlap(weight, tensor);
  });
}

std::vector<ir::Encoding> choose_encodings(std::span<const at::Tensor> captures, const Options& options,
                                           const SparedWeights& spared) {
  std::vector<ir::Encoding> encodings(captures.size(), ir::Encoding::None);
  std::size_t fitting_bytes = 0;
  for (std::size_t i = 0; i < captures.size(); ++i) {
    if (options.precision != Precision::Full) {
      if (!spared.has(captures[i])) encodings[i] = encoding_of(options.precision);
    } else if (options.compile_on_call) {
      encodings[i] = likely_lossless(captures[i]);
      if (is_lossless(encodings[i])) fitting_bytes += captures[i].nbytes();
    }
  }
  if (fitting_bytes < kBytesWorthHalving) std::ranges::replace_if(encodings, ir::is_lossless, ir::Encoding::None);
  return encodings;
}

PrecisionTrial::PrecisionTrial(at::Tensor weight)
    : weight_(std::move(weight)), outer_(std::exchange(current_trial, this)) {}

PrecisionTrial::~PrecisionTrial() { current_trial = outer_; }

PrecisionTrial* PrecisionTrial::current() { return current_trial; }

bool PrecisionTrial::narrows(const at::Tensor& capture) const { return weight_.defined() && overlap(weight_, capture); }

}  // namespace kiln::runtime
