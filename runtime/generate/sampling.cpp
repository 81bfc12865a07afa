#include "runtime/generate/sampling.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <kiln/error.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

namespace kiln::generate {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

void filter_row(std::span<float> scores, std::span<const float> chances, double top_p, std::size_t fewest_kept) {
  // All tokens up to this chance have at most `1 - top_p` between them, so they go whatever their order is.
  const auto negligible = static_cast<float>((1 - top_p) / static_cast<double>(2 * scores.size()));
  std::vector<std::size_t> candidates;
  double below = 0;
  for (std::size_t token = 0; token < scores.size(); ++token) {
    chances[token] > negligible ? candidates.push_back(token) : void(below += chances[token]);
  }
  if (std::isnan(below)) return;
  if (candidates.size() < fewest_kept) {
    candidates.resize(scores.size());
    std::iota(candidates.begin(), candidates.end(), 0);
    below = 0;
  }
  std::ranges::stable_sort(candidates, {}, [&](std::size_t token) { return scores[token]; });

  std::vector<std::pair<std::size_t, float>> kept;
  for (std::size_t rank = 0; rank < candidates.size(); ++rank) {
    const std::size_t token = candidates[rank];
    below += chances[token];
    if (static_cast<float>(below) > static_cast<float>(1 - top_p) || rank + fewest_kept >= candidates.size())
      kept.emplace_back(token, scores[token]);
  }
  std::ranges::fill(scores, kNever);
  for (const auto& [token, score] : kept) scores[token] = score;
}

void require_option(bool holds, const char* name, const char* range, double value) {
  if (!holds) throw Error(c10::str("generate: ", name, " must be ", range, ", but it is ", value, "."));
}

}  // namespace

at::Tensor keep_top_p(const at::Tensor& scores, double top_p, std::int64_t fewest_kept) {
  at::Tensor kept = scores.clone(c10::MemoryFormat::Contiguous);
  const at::Tensor chances = kept.softmax(-1);
  const auto width = static_cast<std::size_t>(kept.size(-1));
  for (std::size_t start = 0; std::cmp_less(start, kept.numel()); start += width) {
    filter_row({kept.mutable_data_ptr<float>() + start, width}, {chances.const_data_ptr<float>() + start, width}, top_p,
               fewest_kept);
  }
  return kept;
}

Sampler::Sampler(serialize::Generation saved, const GenerationOptions& options) : settings_(std::move(saved)) {
  serialize::Generation& own = settings_;
  own.do_sample = options.do_sample.value_or(own.do_sample || options.temperature || options.top_k || options.top_p);
  own.max_new_tokens = options.max_new_tokens.value_or(own.max_new_tokens);
  own.min_new_tokens = options.min_new_tokens.value_or(own.min_new_tokens);
  own.temperature = options.temperature.value_or(own.temperature);
  own.top_k = options.top_k.value_or(own.top_k);
  own.top_p = options.top_p.value_or(own.top_p);
  own.repetition_penalty = options.repetition_penalty.value_or(own.repetition_penalty);
  own.stop_tokens = options.stop_tokens.value_or(own.stop_tokens);
  if (options.seed) generator_ = at::detail::createCPUGenerator(*options.seed);

  const auto real = [](std::int64_t value) { return static_cast<double>(value); };
  require_option(options.max_new_tokens.value_or(1) > 0, "max_new_tokens", "positive", real(own.max_new_tokens));
  require_option(own.min_new_tokens >= 0, "min_new_tokens", "0 or more", real(own.min_new_tokens));
  require_option(own.repetition_penalty > 0, "repetition_penalty", "positive", own.repetition_penalty);
  if (!own.do_sample) return;
  require_option(own.temperature > 0, "temperature", "positive (for greedy search, turn do_sample off)",
                 own.temperature);
  require_option(own.top_k >= 0, "top_k", "0 or more", real(own.top_k));
  require_option(own.top_p >= 0 && own.top_p <= 1, "top_p", "from 0 to 1", own.top_p);
}

bool Sampler::stops_at(std::int64_t token) const { return std::ranges::count(settings_.stop_tokens, token) != 0; }

std::int64_t Sampler::choose(const at::Tensor& logits, std::span<const std::int64_t> earlier, std::int64_t generated) {
  at::Tensor scores = logits.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).reshape({1, -1}).contiguous();
  const std::span values(scores.mutable_data_ptr<float>(), scores.numel());
  const auto has_score = [&](std::int64_t token) { return token >= 0 && token < std::ssize(values); };
  if (settings_.repetition_penalty != 1) {
    const auto penalty = static_cast<float>(settings_.repetition_penalty);
    for (const std::int64_t token : std::set(earlier.begin(), earlier.end())) {
      if (has_score(token)) values[token] = values[token] < 0 ? values[token] * penalty : values[token] / penalty;
    }
  }
  for (const std::int64_t token : settings_.stop_tokens) {
    if (generated < settings_.min_new_tokens && has_score(token)) values[token] = kNever;
  }
  if (!settings_.do_sample) return scores.argmax().item<std::int64_t>();

  if (settings_.temperature != 1) scores = scores / settings_.temperature;
  if (settings_.top_k != 0) {
    const at::Tensor best = std::get<0>(scores.topk(std::min(settings_.top_k, scores.numel())));
    scores = scores.masked_fill(scores < best[0][-1], kNever);
  }
  if (settings_.top_p < 1) scores = keep_top_p(scores, settings_.top_p, 1);
  return scores.softmax(-1).multinomial(1, /*replacement=*/false, generator_).item<std::int64_t>();
}

}  // namespace kiln::generate
