#pragma once

#include <ATen/core/TensorBody.h>
#include <kiln/generator.h>

#include <functional>
#include <string>
#include <vector>

#include "runtime/generate/language_model.h"

namespace kiln::generate {

/// What lies behind a `Generator`, in C++ and in Python: one cache, and the loop that calls a file's traces on it.
class Decoder {
 public:
  using Run = std::function<std::vector<at::Tensor>(const std::string& method, const std::vector<at::Tensor>& inputs)>;

  Decoder(LanguageModel model, Run run) : model_(std::move(model)), run_(std::move(run)) {}

  /// These are as `Generator`'s.
  std::vector<std::int64_t> generate(const std::vector<std::int64_t>& prompt, const GenerationOptions& options,
                                     const std::function<bool(std::int64_t)>& on_token);
  [[nodiscard]] const std::vector<std::int64_t>& tokens() const { return tokens_; }
  void reset();

  [[nodiscard]] const LanguageModel& model() const { return model_; }

 private:
  void check(const std::vector<std::int64_t>& prompt) const;
  void encode(const std::vector<std::int64_t>& prompt);
  /// Runs the model on the tokens that the cache lacks, and gives its logits for the next.
  at::Tensor catch_up();
  void resize_cache(std::int64_t capacity);

  LanguageModel model_;
  Run run_;
  std::vector<std::int64_t> tokens_;
  /// How many of them the cache holds.
  std::int64_t cached_ = 0;
  std::vector<at::Tensor> cache_;
  /// The encoder's result and its mask, and after the first step the keys and values for attending to them.
  std::vector<at::Tensor> source_;
};

}  // namespace kiln::generate
