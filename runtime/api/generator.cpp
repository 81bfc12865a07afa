#include <kiln/error.h>
#include <kiln/generator.h>

#include "runtime/api/wrapper.h"
#include "runtime/generate/decoder.h"

namespace kiln {

Generator::Generator(Compiled model) {
  runtime::Wrapper& wrapper = runtime::Wrapper::of(*model);
  const auto run = [model = std::move(model)](const std::string& method, const std::vector<at::Tensor>& inputs) {
    return runtime::Wrapper::of(*model).run_method(method, inputs);
  };
  decoder_ = std::make_unique<generate::Decoder>(
      generate::LanguageModel(wrapper.engine().report().name, wrapper.generation(), wrapper.traces()), run);
}

Generator::Generator(Generator&& other) noexcept = default;
Generator& Generator::operator=(Generator&& other) noexcept = default;
Generator::~Generator() = default;

std::vector<std::int64_t> Generator::generate(const std::vector<std::int64_t>& prompt, const GenerationOptions& options,
                                              const std::function<bool(std::int64_t)>& on_token) {
  return decoder_->generate(prompt, options, on_token);
}

const std::vector<std::int64_t>& Generator::tokens() const { return decoder_->tokens(); }

std::int64_t Generator::context_length() const { return decoder_->model().longest_prompt(); }

void Generator::reset() { decoder_->reset(); }

}  // namespace kiln
