// Trains a classifier of handwritten digits through kiln, and saves it. classify.cpp runs the saved file.
#include <kiln/kiln.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <chrono>
#include <cstdio>
#include <iostream>

#include "digits.h"

namespace {

class ClassifierImpl : public torch::nn::Module {
 public:
  ClassifierImpl() : Module("DigitClassifier") {}

  torch::Tensor forward(const torch::Tensor& images) {
    torch::Tensor features = torch::gelu(embed_(images));
    features = features + torch::gelu(mix_(norm_(features)));
    return head_(features);
  }

 private:
  torch::nn::Linear embed_ = register_module("embed", torch::nn::Linear(64, 128));
  torch::nn::LayerNorm norm_ = register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({128})));
  torch::nn::Linear mix_ = register_module("mix", torch::nn::Linear(128, 128));
  torch::nn::Linear head_ = register_module("head", torch::nn::Linear(128, 10));
};
TORCH_MODULE(Classifier);

/// Returns the last loss.
template <typename Model>
double train(Model& model, const digits::Examples& examples) {
  constexpr int kEpochs = 30;
  constexpr int kBatchSize = 64;
  torch::manual_seed(1);
  torch::optim::Adam optimizer(model->parameters(), 2e-3);
  torch::Tensor loss;
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    for (const torch::Tensor& batch : torch::randperm(examples.labels.size(0), torch::kLong).split(kBatchSize)) {
      optimizer.zero_grad();
      loss = torch::cross_entropy_loss(model(examples.images.index_select(0, batch)),
                                       examples.labels.index_select(0, batch));
      loss.backward();
      optimizer.step();
    }
  }
  return loss.item<double>();
}

template <typename Model>
double seconds_to_train(const char* name, Model& model, const digits::Dataset& data) {
  const auto start = std::chrono::steady_clock::now();
  const double loss = train(model, data.training);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  model->eval();
  const torch::NoGradGuard no_grad;
  const torch::Tensor is_right = model(data.held_out.images).argmax(1) == data.held_out.labels;
  std::printf("trained %s in %.2f s; last loss %.4f; %.1f%% of the held-out digits are right\n", name, seconds.count(),
              loss, 100 * is_right.to(torch::kFloat).mean().item<double>());
  return seconds.count();
}

Classifier untrained() {
  torch::manual_seed(0);
  return {};
}

void train_and_save(const digits::Dataset& data, const std::filesystem::path& folder) {
  Classifier twin = untrained();
  const double eager_seconds = seconds_to_train("in eager mode", twin, data);

  Classifier net = untrained();
  kiln::Compiled fast = kiln::compile(net);
  const double compiled_seconds = seconds_to_train("through kiln", fast, data);
  const kiln::Report report = kiln::explain(fast);
  double compiling_seconds = 0;
  for (const auto& [phase, seconds] : report.compile_seconds) compiling_seconds += seconds;
  std::printf("speed-up of %ld compiled steps: %.2fx, or %.2fx with the %.2f s of compiling\n",
              report.compiled_backward_passes, eager_seconds / (compiled_seconds - compiling_seconds),
              eager_seconds / compiled_seconds, compiling_seconds);

  const torch::NoGradGuard no_grad;
  const torch::Tensor all_digits = data.held_out.images;
  const torch::Tensor one_digit = all_digits.narrow(0, 0, 1);

  // The file serves the shapes that were called before the save. The values do not matter.
  fast->forward(torch::zeros_like(one_digit));
  fast->forward(torch::zeros_like(all_digits));
  kiln::save(fast, folder / "digits.pt");
  std::printf("compiled and saved: %ju bytes\n", std::filesystem::file_size(folder / "digits.pt"));

  const digits::EagerResults eager{.logits = net(all_digits),
                                   .one_digit_ms = digits::median_milliseconds([&] { net(one_digit); }),
                                   .all_digits_ms = digits::median_milliseconds([&] { net(all_digits); })};
  eager.write(folder / "eager.txt");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: digits_train DIGITS_CSV_GZ OUTPUT_FOLDER\n";
    return 2;
  }
  try {
    std::printf("data: %s\n", digits::kCredit);
    train_and_save(digits::read_dataset(argv[1]), argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
