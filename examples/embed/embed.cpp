// Embeds token ids with the model that export.py saved. It needs neither Python nor the model's class.

#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <kiln/kiln.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <map>
#include <span>
#include <stdexcept>
#include <string>

namespace {

at::Tensor embed(kiln::Compiled& model, std::span<char*> tokens) {
  const at::Tensor ids = at::ones({1, std::ssize(tokens)}, at::kLong);
  const at::Tensor mask = at::ones(ids.sizes(), at::kLong);
  for (std::int64_t position = 0; position < std::ssize(tokens); ++position)
    ids[0][position] = std::stol(tokens[position]);
  const c10::NoGradGuard no_grad;
  return model->run(std::map<std::string, at::Tensor>{{"input_ids", ids}, {"attention_mask", mask}}).at(0)[0];
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  if (arguments.size() < 3) throw std::runtime_error("usage: embed minilm.pt ID...");
  kiln::Compiled model = kiln::load(arguments[1]);
  const at::Tensor embedding = embed(model, arguments.subspan(2));
  for (std::int64_t index = 0; index < embedding.numel(); ++index) std::cout << embedding[index].item<float>() << ' ';
  std::cout << '\n';
  std::cerr << kiln::explain(model) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "embed: " << error.what() << '\n';
  return 1;
}
