#include <kiln/kiln.h>

#include <iostream>
#include <sstream>

namespace {

bool a_foreign_file_raises_format_error() {
  std::istringstream page("<html>");
  try {
    kiln::load(page);
  } catch (const kiln::FormatError&) {
    return true;
  }
  return false;
}

}  // namespace

int main() {
  const torch::NoGradGuard no_grad;
  const auto model = [](const torch::Tensor& x) { return x.mul(2).add(1).relu(); };
  kiln::Compiled fast = kiln::compile(model);
  fast->forward(torch::zeros({3, 5}));
  kiln::save(fast, "model.pt");

  kiln::Compiled loaded = kiln::load("model.pt");
  const torch::Tensor x = torch::randn({3, 5});
  const bool agrees = loaded->forward(x).allclose(model(x));
  const kiln::Report report = kiln::explain(loaded);
  std::cout << report << '\n';
  return agrees && report.compiled_calls == 1 && a_foreign_file_raises_format_error() ? 0 : 1;
}
