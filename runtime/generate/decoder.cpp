#include "runtime/generate/decoder.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <kiln/error.h>

#include <algorithm>

#include "runtime/generate/sampling.h"
#include "runtime/record/autocast.h"

namespace kiln::generate {
namespace {

using serialize::Generation;

at::Tensor row_of(c10::IntArrayRef ids) { return at::tensor(ids, at::kLong).unsqueeze(0); }

}  // namespace

std::vector<std::int64_t> Decoder::generate(const std::vector<std::int64_t>& prompt, const GenerationOptions& options,
                                            const std::function<bool(std::int64_t)>& on_token) {
  // A cache that one turn made in inference mode could not be written by a turn outside it.
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  const record::WithoutAutocast as_saved;
  Sampler sampler(model_.settings(), options);
  check(prompt);
  if (model_.has_encoder()) reset();
  auto take_back = c10::make_scope_exit([this, before = std::ssize(tokens_)] {
    tokens_.resize(before);
    cached_ = std::min(cached_, before);
  });
  if (const auto& start = model_.settings().start_token) {
    encode(prompt);
    tokens_ = {*start};
  } else {
    tokens_.insert(tokens_.end(), prompt.begin(), prompt.end());
  }

  const Generation& settings = sampler.settings();
  std::int64_t most = model_.largest_capacity() + 1 - std::ssize(tokens_);
  if (settings.max_new_tokens != 0) {
    most = std::min(most, settings.max_new_tokens);
  } else if (settings.max_length != 0) {
    most = std::clamp<std::int64_t>(settings.max_length - std::ssize(tokens_), 1, most);
  }
  std::vector<std::int64_t> reply;
  for (bool goes_on = true; goes_on && std::ssize(reply) < most;) {
    const std::int64_t token = sampler.choose(catch_up(), tokens_, std::ssize(reply));
    tokens_.push_back(token);
    reply.push_back(token);
    goes_on = (!on_token || on_token(token)) && !sampler.stops_at(token);
  }
  take_back.release();
  return reply;
}

void Decoder::reset() {
  tokens_.clear();
  cached_ = 0;
  // A masked position still spoils attention if an earlier conversation left a NaN in it.
  cache_.clear();
  source_.clear();
}

void Decoder::check(const std::vector<std::int64_t>& prompt) const {
  if (prompt.empty()) throw Error("generate needs a prompt of at least one token, but it is empty.");
  const std::int64_t vocabulary = model_.settings().vocabulary;
  const auto stray = std::ranges::find_if(prompt, [&](std::int64_t id) { return id < 0 || id >= vocabulary; });
  if (stray != prompt.end()) {
    throw Error(c10::str("generate: the id ", *stray, " at position ", stray - prompt.begin(),
                         " of the prompt is outside the vocabulary, whose ids are 0 to ", vocabulary - 1, "."));
  }
  const std::int64_t earlier = model_.has_encoder() ? 0 : std::ssize(tokens_);
  if (earlier + std::ssize(prompt) > model_.longest_prompt()) {
    throw Error(c10::str("generate: the prompt is too long. It has ", prompt.size(), " tokens",
                         earlier != 0 ? c10::str(" and follows ", earlier, " of earlier turns") : "",
                         ", but the model reads at most ", model_.longest_prompt(), "."));
  }
}

void Decoder::encode(const std::vector<std::int64_t>& prompt) {
  std::vector<std::int64_t> ids = prompt;
  std::vector<std::int64_t> visible(prompt.size(), 1);
  ids.resize(model_.padded_length(std::ssize(prompt)));
  visible.resize(ids.size());
  const at::Tensor mask = row_of(visible);
  source_ = {run_(Generation::kEncode, {row_of(ids), mask}).at(0), mask};
}

at::Tensor Decoder::catch_up() {
  for (;;) {
    const auto [count, capacity] = model_.next_block(cached_, std::ssize(tokens_) - cached_);
    resize_cache(capacity);
    std::vector<at::Tensor> inputs{row_of(c10::IntArrayRef(tokens_).slice(cached_, count)),
                                   at::full({}, cached_, at::kLong)};
    inputs.insert(inputs.end(), cache_.begin(), cache_.end());
    inputs.insert(inputs.end(), source_.begin(), source_.end());
    const std::vector<at::Tensor> outputs = run_(cached_ == 0 ? Generation::kBegin : Generation::kStep, inputs);
    const at::Tensor& logits = outputs.at(0);
    source_.insert(source_.end(), outputs.begin() + 1, outputs.end());
    cached_ += count;
    if (cached_ == std::ssize(tokens_)) return logits;
  }
}

void Decoder::resize_cache(std::int64_t capacity) {
  cache_.resize(model_.cache().size());
  for (std::size_t i = 0; i < cache_.size(); ++i) {
    if (cache_[i].defined() && cache_[i].size(2) == capacity) continue;
    const ir::InputSpec& spec = model_.cache()[i];
    const at::Tensor resized =
        at::zeros({1, spec.sizes[1], capacity, spec.sizes[3]}, static_cast<c10::ScalarType>(spec.dtype));
    if (cached_ != 0) resized.narrow(2, 0, cached_).copy_(cache_[i].narrow(2, 0, cached_));
    cache_[i] = resized;
  }
}

}  // namespace kiln::generate
