#include "runtime/plan/precision.h"

#include <algorithm>
#include <array>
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

std::span<const std::uint32_t> float_bits(const at::Tensor& weight) {
  return {static_cast<const std::uint32_t*>(weight.const_data_ptr()), static_cast<std::size_t>(weight.numel())};
}

bool seems_to_fit_bfloat16(const at::Tensor& weight) {
  if (weight.scalar_type() != at::kFloat || weight.dim() != 2 || !weight.is_non_overlapping_and_dense()) return false;
  const auto values = float_bits(weight);
  std::uint32_t seen = 0;
  for (std::size_t i = 0; i < values.size(); i += values.size() / kSampledValues + 1) seen |= values[i];
  // Zeros are a weight that has yet to be trained.
  return seen != 0 && (seen & 0xffff) == 0;
}

}  // namespace

ir::Encoding encoding_of(Precision precision) {
  using enum ir::Encoding;
  return std::array{None, BFloat16, Int8, Int4}.at(static_cast<std::size_t>(precision));
}

bool fits_bfloat16(const at::Tensor& weight) {
  const auto values = float_bits(weight);
  std::uint32_t seen = 0;
#pragma omp simd reduction(| : seen)
  for (std::size_t i = 0; i < values.size(); ++i) seen |= values[i];  // NOLINT(modernize-loop-convert): OpenMP's form
  return (seen & 0xffff) == 0;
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
    } else if (options.compile_on_call && captures[i].nbytes() >= kSmallestMatrixBytes &&
               seems_to_fit_bfloat16(captures[i])) {
      encodings[i] = ir::Encoding::Lossless;
      fitting_bytes += captures[i].nbytes();
    }
  }
  if (fitting_bytes < kBytesWorthHalving) std::ranges::replace(encodings, ir::Encoding::Lossless, ir::Encoding::None);
  return encodings;
}

PrecisionTrial::PrecisionTrial(at::Tensor weight)
    : weight_(std::move(weight)), outer_(std::exchange(current_trial, this)) {}

PrecisionTrial::~PrecisionTrial() { current_trial = outer_; }

PrecisionTrial* PrecisionTrial::current() { return current_trial; }

bool PrecisionTrial::narrows(const at::Tensor& capture) const { return weight_.defined() && overlap(weight_, capture); }

}  // namespace kiln::runtime
