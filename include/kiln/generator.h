#pragma once

#include <kiln/compiled.h>
#include <kiln/export.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace kiln {

namespace generate {
class Decoder;
}

/// These mean what they do to transformers' `generate`. One that is not set has the value that the model was saved
/// with.
struct GenerationOptions {
  std::optional<std::int64_t> max_new_tokens = std::nullopt;
  std::optional<std::int64_t> min_new_tokens = std::nullopt;
  /// Where it is not set, giving a temperature, `top_k` or `top_p` turns sampling on.
  std::optional<bool> do_sample = std::nullopt;
  std::optional<double> temperature = std::nullopt;
  /// 0 keeps all tokens.
  std::optional<std::int64_t> top_k = std::nullopt;
  std::optional<double> top_p = std::nullopt;
  std::optional<double> repetition_penalty = std::nullopt;
  std::optional<std::vector<std::int64_t>> stop_tokens = std::nullopt;
  /// Without one, sampling draws from LibTorch's default generator, which all threads share.
  std::optional<std::uint64_t> seed = std::nullopt;
};

/// One conversation with a language model that was saved after a call of `generate()` in Python. It owns a key-value
/// cache, and serves one thread at a time. Any number of generators may share a model.
class KILN_API Generator {
 public:
  /// Throws `Error` where the model was not saved for generation.
  explicit Generator(Compiled model);
  Generator(Generator&& other) noexcept;
  Generator& operator=(Generator&& other) noexcept;
  ~Generator();

  /// Adds `prompt` to the conversation, and then the model's reply, which it returns. The reply ends with a stop token,
  /// at `max_new_tokens`, when the context is full, or with a token for which `on_token` returns false. For a model
  /// with an encoder, each prompt begins a new conversation.
  ///
  /// Throws `Error` for a prompt that is empty, is too long or has an id outside the vocabulary. After any exception
  /// the conversation is as it was.
  std::vector<std::int64_t> generate(const std::vector<std::int64_t>& prompt, const GenerationOptions& options = {},
                                     const std::function<bool(std::int64_t)>& on_token = {});

  /// The conversation so far.
  [[nodiscard]] const std::vector<std::int64_t>& tokens() const;
  /// The most tokens that the model can read at once.
  [[nodiscard]] std::int64_t context_length() const;
  /// Begins a new conversation.
  void reset();

 private:
  std::unique_ptr<generate::Decoder> decoder_;
};

}  // namespace kiln
