#include "runtime/record/fast_draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "platform/cpu.h"
#include "runtime/record/eligibility.h"

namespace kiln::record {
namespace {

constexpr int kWords = at::MERSENNE_STATE_N;
constexpr int kLag = at::MERSENNE_STATE_M;

std::uint32_t twisted(std::uint32_t word, std::uint32_t next, std::uint32_t lagging) {
  const std::uint32_t mixed = (word & at::UMASK) | (next & at::LMASK);
  return lagging ^ (mixed >> 1) ^ (-(next & 1) & at::MATRIX_A);
}

[[gnu::always_inline]] inline void twist(std::uint32_t* state) {
#pragma omp simd safelen(16)
  for (int i = 0; i < kWords - kLag; ++i) state[i] = twisted(state[i], state[i + 1], state[i + kLag]);
#pragma omp simd safelen(16)
  for (int i = kWords - kLag; i < kWords - 1; ++i) state[i] = twisted(state[i], state[i + 1], state[i + kLag - kWords]);
  state[kWords - 1] = twisted(state[kWords - 1], state[0], state[kLag - 1]);
}

std::uint32_t tempered(std::uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680;
  word ^= (word << 15) & 0xefc60000;
  return word ^ (word >> 18);
}

/// What as many calls of the Mersenne Twister would give, a run of its state at a time.
[[gnu::always_inline]] inline void draw_words(at::mt19937_data_pod& engine, std::span<std::uint32_t> words) {
  while (!words.empty()) {
    if (engine.left_ == 1) {
      twist(engine.state_.data());
      engine.left_ = kWords + 1;
      engine.next_ = 0;
    }
    const int count = static_cast<int>(std::min<std::size_t>(engine.left_ - 1, words.size()));
    const std::uint32_t* state = engine.state_.data() + engine.next_;
#pragma omp simd
    for (int i = 0; i < count; ++i) words[i] = tempered(state[i]);
    engine.left_ -= count;
    engine.next_ += count;
    words = words.subspan(count);
  }
}

/// ATen makes a fraction of 53 bits from two words, and compares it with the probability.
[[gnu::always_inline]] inline void fill_mask(at::mt19937_data_pod& state, double probability, std::span<float> mask) {
  const auto limit = static_cast<std::uint64_t>(std::ceil(std::ldexp(probability, 53)));
  const auto high_limit = static_cast<std::uint32_t>(limit >> 32);
  const auto low_limit = static_cast<std::uint32_t>(limit);
  constexpr std::uint32_t kHighBits = (1U << 21) - 1;
  std::array<std::uint32_t, 2048> words{};
  while (!mask.empty()) {
    const std::size_t count = std::min(words.size() / 2, mask.size());
    draw_words(state, std::span(words).first(2 * count));
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint32_t high = words[2 * i] & kHighBits;
      const std::uint32_t borrow = words[2 * i + 1] < low_limit ? 1 : 0;
      mask[i] = static_cast<std::int32_t>(high) < static_cast<std::int32_t>(high_limit + borrow) ? 1.0F : 0.0F;
    }
    mask = mask.subspan(count);
  }
}

void draw_mask(at::Generator generator, double probability, std::span<float> mask) {
  const std::lock_guard lock(generator.mutex());
  auto& source = *generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = source.engine();
  at::mt19937_data_pod state = engine.data();
  platform::with_widest_vectors([&] { fill_mask(state, probability, mask); });
  engine.set_data(state);
  source.set_engine(engine);
}

std::span<float> elements_of(const at::Tensor& dense) {
  return {dense.mutable_data_ptr<float>(), static_cast<std::size_t>(dense.numel())};
}

/// Some builds of LibTorch hand the drawing to MKL, which is fast already.
bool draws_as_aten_does() {
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set, c10::default_excluded_set);
  const c10::InferenceMode ordinary(false);
  constexpr std::int64_t kSample = 2000;
  constexpr double kProbability = 0.3;
  const std::array generators{at::detail::createCPUGenerator(), at::detail::createCPUGenerator()};
  const at::Tensor own = at::empty({kSample}, at::kFloat);
  draw_mask(generators[0], kProbability, elements_of(own));
  return at::empty({kSample}, at::kFloat).bernoulli_(kProbability, generators[1]).equal(own) &&
         generators[0].get_state().equal(generators[1].get_state());
}

}  // namespace

bool draw_in_bulk(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack) {
  if (schema.name() != "aten::bernoulli_" || schema.overload_name() != "float") return false;
  const auto arguments = torch::jit::last(stack, 3);
  const at::Tensor& mask = arguments[0].toTensor();
  const double probability = arguments[1].toDouble();
  const at::Generator generator = arguments[2].isNone() ? at::Generator() : arguments[2].toGenerator();
  const bool is_plain = unusual_external_kind(mask) == nullptr && mask.scalar_type() == at::kFloat &&
                        mask.is_non_overlapping_and_dense() && !mask.requires_grad() && active_mode() == nullptr &&
                        (!mask.is_inference() || c10::InferenceMode::is_enabled()) &&
                        (!generator.defined() || generator.device().is_cpu());
  if (!is_plain || !(probability >= 0 && probability <= 1)) return false;
  static const bool is_the_same = draws_as_aten_does();
  if (!is_the_same) return false;
  draw_mask(generator.defined() ? generator : at::detail::getDefaultCPUGenerator(), probability, elements_of(mask));
  if (!mask.is_inference()) mask.unsafeGetTensorImpl()->bump_version();
  torch::jit::drop(stack, 2);
  return true;
}

}  // namespace kiln::record
