// Trains a classifier of handwritten digits, compiles it and saves it. classify.cpp runs the saved file.
#include <kiln/kiln.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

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

void train(Classifier& net, const digits::Examples& examples) {
  constexpr int kEpochs = 30;
  constexpr int kBatchSize = 64;
  torch::optim::Adam optimizer(net->parameters(), 2e-3);
  torch::Tensor loss;
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    for (const torch::Tensor& batch : torch::randperm(examples.labels.size(0), torch::kLong).split(kBatchSize)) {
      optimizer.zero_grad();
      loss = torch::cross_entropy_loss(net(examples.images.index_select(0, batch)),
                                       examples.labels.index_select(0, batch));
      loss.backward();
      optimizer.step();
    }
  }
  std::printf("trained for %d epochs on %ld digits; last loss %.4f\n", kEpochs, examples.labels.size(0),
              loss.item<double>());
}

void train_and_save(const digits::Dataset& data, const std::filesystem::path& folder) {
  torch::manual_seed(0);
  Classifier net;
  train(net, data.training);

  net->eval();
  const torch::NoGradGuard no_grad;
  const torch::Tensor all_digits = data.held_out.images;
  const torch::Tensor one_digit = all_digits.narrow(0, 0, 1);

  // The file serves the shapes that were called before the save. The values do not matter.
  kiln::Compiled fast = kiln::compile(net);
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
