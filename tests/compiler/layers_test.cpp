#include <random>

#include "tests/compiler/agreement.h"

namespace kiln::testing {
namespace {

using Sizes = std::vector<std::int64_t>;

/// A sum's rounding errors grow with its length, in eager too.
constexpr double kLongSum = 128;

template <typename... Parts>
std::string described(const Parts&... parts) {
  std::ostringstream text;
  ((text << parts << ' '), ...);
  return text.str();
}

/// Scaled so that a sum over all but the first dimension is about 1.
at::Tensor random_weight(const Sizes& sizes, at::ScalarType dtype = at::kFloat) {
  const at::Tensor weight = random_tensor(sizes, dtype);
  return weight / std::sqrt(static_cast<double>(weight[0].numel()));
}

/// Draws other numbers under each CPU, and the same on every run.
class Dice {
 public:
  explicit Dice(const std::string& seed) : seeds_(seed.begin(), seed.end()), engine_(seeds_) {}
  std::int64_t up_to(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % (high - low + 1));
  }
  std::int64_t among(const Sizes& choices) { return choices[up_to(0, std::ssize(choices) - 1)]; }
  bool one_in(std::int64_t times) { return up_to(1, times) == 1; }

 private:
  std::seed_seq seeds_;
  std::mt19937 engine_;
};

KILN_TEST_ON_EACH_CPU(Layers);

TEST_P(Layers, ReductionsAgreeAlongEachDimension) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kLong, at::kByte}) {
    for (const std::int64_t dim : {0, 1, 2}) {
      SCOPED_TRACE(described(dtype, "along", dim));
      const Function reductions = [dim](const Tensors& x) {
        const auto [lowest, place] = x[0].min(dim, true);
        return Tensors{x[0].sum(dim), x[0].amax({dim, (dim + 1) % 3}), lowest, place, (x[0] > 2).any(dim)};
      };
      expect_generated_as_eager(reductions, {random_tensor({15, 17, 65}, dtype)}, kLongSum);
    }
  }
}

TEST_P(Layers, WholeReductionsAgreeAtAwkwardSizesAndLayouts) {
  const Function reductions = [](const Tensors& x) {
    return Tensors{x[0].mean(), x[0].argmax(), x[0].std(false), x[0].norm(), (x[0] > -3).all()};
  };
  for (const at::Tensor& x :
       {random_tensor({1}), random_tensor({63}), random_tensor({65, 17}).t(), random_tensor({1 << 17}),
        random_tensor({100'003}), random_tensor({256, 515}).slice(1, 1, 515, 2)}) {
    SCOPED_TRACE(described(x.sizes()));
    expect_generated_as_eager(reductions, {x}, kLongSum);
  }
}

TEST_P(Layers, SoftmaxAndNormalizationAgreeAtAwkwardSizes) {
  for (const std::int64_t size : {1, 15, 17, 63, 65, 1000}) {
    SCOPED_TRACE(size);
    const at::ScalarType dtype = size == 17 ? at::kDouble : at::kFloat;
    const at::Tensor weight = random_tensor({size}, dtype);
    const at::Tensor bias = random_tensor({size}, dtype);
    const Function layers = [&](const Tensors& x) {
      return Tensors{x[0].softmax(-1), x[0].log_softmax(1), at::layer_norm(x[0], {size}, weight, bias),
                     at::rms_norm(x[0], {size}, weight), at::group_norm(x[0], 2)};
    };
    expect_generated_as_eager(layers, {random_tensor({3, 18, size}, dtype)}, kLongSum);
  }
}

TEST_P(Layers, ALinearLayerAgreesWithEachEpilogue) {
  const std::vector<Sizes> shapes{{1, 64, 256}, {1, 1, 1},   {2, 9, 70},   {3, 130, 17},   {5, 17, 1},
                                  {7, 33, 3},   {13, 1, 65}, {15, 63, 15}, {65, 1100, 129}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    SCOPED_TRACE(described(at::IntArrayRef(shapes[i])));
    const std::int64_t columns = shapes[i][2];
    const at::ScalarType dtype = i % 4 == 3 ? at::kDouble : at::kFloat;
    const at::Tensor weight = random_weight({columns, shapes[i][1]}, dtype);
    const at::Tensor bias = random_tensor({columns}, dtype);
    const Function layer = [&](const Tensors& x) {
      return Tensors{at::gelu(at::linear(x[0], weight, bias)) + x[1], at::linear(x[2], weight).relu(),
                     at::addmm(x[1], x[2] * 2, weight.t(), 0.5, 0.25).tanh().t().contiguous()};
    };
    const at::Tensor input = random_tensor({shapes[i][0], shapes[i][1]}, dtype);
    expect_generated_as_eager(layer, renewed({input, random_tensor({shapes[i][0], columns}, dtype), input}), kLongSum);
  }
}

TEST_P(Layers, ProductsOfTwoInputsAgreeInEachLayout) {
  Dice dice(GetParam());
  const auto matrices = [&](std::int64_t batch, std::int64_t rows, std::int64_t columns) {
    if (dice.one_in(4)) return random_tensor({rows, batch, 2 * columns}).transpose(0, 1).slice(2, 0, 2 * columns, 2);
    return dice.one_in(2) ? random_tensor({batch, rows, columns}) : random_tensor({batch, columns, rows}).mT();
  };
  for (int round = 0; round < 16; ++round) {
    const Sizes sizes{1, 2, 3, 7, 15, 17, 33, 63, 65, 200};
    const std::int64_t depth = dice.among(sizes);
    const at::Tensor left = matrices(dice.among({1, 3}), dice.among(sizes), depth);
    const at::Tensor right = matrices(dice.among({1, 3}), depth, dice.among(sizes));
    SCOPED_TRACE(described(left.sizes(), left.strides(), right.sizes(), right.strides()));
    const double scale = 1 / std::sqrt(static_cast<double>(depth));
    expect_generated_as_eager([=](const Tensors& x) { return Tensors{x[0].matmul(x[1]) * scale}; }, {left, right},
                              kLongSum);
  }
}

TEST_P(Layers, ConvolutionsWithRandomParametersAgree) {
  Dice dice(GetParam());
  for (int round = 0; round < 40; ++round) {
    const bool is_depthwise = dice.one_in(4);
    const bool is_plain_3x3 = !is_depthwise && dice.one_in(4);
    const std::int64_t rank = is_plain_3x3 ? 2 : dice.among({1, 2, 2, 2, 2, 3});
    const std::int64_t groups = is_depthwise ? dice.among({3, 8, 17, 40}) : is_plain_3x3 ? 1 : dice.among({1, 1, 2, 3});
    const Sizes channels = is_depthwise ? Sizes{1} : is_plain_3x3 ? Sizes{16, 32, 40, 64} : Sizes{1, 3, 5, 16, 19, 33};
    Sizes kernel{groups * dice.among(channels), dice.among(channels)};
    Sizes image{dice.up_to(1, 3), groups * kernel[1]};
    Sizes stride;
    Sizes padding;
    Sizes dilation;
    for (std::int64_t d = 0; d < rank; ++d) {
      kernel.push_back(is_plain_3x3 ? 3 : dice.up_to(1, 7 - 3 * (rank / 2) - rank / 3));
      stride.push_back(is_plain_3x3 ? 1 : dice.among({1, 1, 2, 3}));
      dilation.push_back(is_plain_3x3 ? 1 : dice.among({1, 1, 2}));
      padding.push_back(dice.up_to(0, 2));
      image.push_back(dilation[d] * (kernel.back() - 1) + dice.up_to(1, rank == 3 ? 5 : 30));
    }
    const at::Tensor weight = random_weight(kernel);
    const at::Tensor bias = dice.one_in(3) ? at::Tensor() : random_tensor({kernel[0]});
    const at::Tensor statistic = torch::rand({kernel[0]}) + 0.5;
    const bool has_epilogue = dice.one_in(2);
    at::Tensor input = random_tensor(image);
    if (rank == 2 && dice.one_in(3)) input = input.contiguous(at::MemoryFormat::ChannelsLast);

    SCOPED_TRACE(described("image", input.sizes(), input.strides(), "weight", weight.sizes(), "stride", stride,
                           "padding", padding, "dilation", dilation, "epilogue", has_epilogue));
    const Function layer = [&](const Tensors& x) {
      const at::Tensor y =
          at::convolution(x[0], weight, bias, stride, padding, dilation, false, Sizes(rank, 0), groups);
      if (!has_epilogue) return Tensors{y};
      return Tensors{at::batch_norm(y, statistic, statistic, statistic, statistic, false, 0, 1e-5, false).relu_()};
    };
    expect_generated_as_eager(layer, {input}, 4 * kLongSum);
  }
}

TEST_P(Layers, PoolingWithRandomParametersAgrees) {
  Dice dice(GetParam());
  for (int round = 0; round < 6; ++round) {
    const Sizes kernel{dice.up_to(1, 4), dice.up_to(2, 3)};
    const Sizes stride{dice.up_to(1, 3), dice.up_to(1, 3)};
    const Sizes padding{dice.up_to(0, kernel[0] / 2), dice.up_to(0, 1)};
    const Sizes adapted{dice.up_to(1, 7), dice.up_to(1, 7)};
    const bool ceil_mode = dice.one_in(2);
    const bool counts_padding = dice.one_in(2);
    at::Tensor input = random_tensor({2, dice.among({1, 3, 17, 32}), dice.up_to(4, 18), dice.up_to(4, 35)});
    if (dice.one_in(2)) input = input.contiguous(at::MemoryFormat::ChannelsLast);
    SCOPED_TRACE(
        described(input.sizes(), input.strides(), kernel, "by", stride, "padded", padding, ceil_mode, adapted));
    const Function pools = [&](const Tensors& x) {
      const auto [largest, place] = at::adaptive_max_pool2d(x[0], adapted);
      return Tensors{at::max_pool2d(x[0], kernel, stride, padding, 1, ceil_mode),
                     at::avg_pool2d(x[0], kernel, stride, padding, ceil_mode, counts_padding),
                     at::adaptive_avg_pool2d(x[0], adapted), largest, place};
    };
    expect_generated_as_eager(pools, {input});
  }
}

TEST_P(Layers, AttentionAgreesWithEachKindOfMask) {
  // Queries, keys and depth. The last is long enough to be taken in blocks.
  for (const Sizes& sizes : std::vector<Sizes>{{1, 17, 8}, {15, 65, 20}, {700, 700, 8}}) {
    SCOPED_TRACE(described(sizes));
    const Function attention = [](const Tensors& x) {
      return Tensors{
          at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, /*is_causal=*/true),
          at::scaled_dot_product_attention(x[0], x[1], x[2], x[3] > -1, 0, false, 0.5),
          at::scaled_dot_product_attention(x[0], x[1].slice(1, 0, 2), x[2].slice(1, 0, 2), x[3], 0, false, {},
                                           /*enable_gqa=*/true)};
    };
    const auto heads = [&](std::int64_t length) { return random_tensor({1, length, 4, sizes[2]}).transpose(1, 2); };
    expect_generated_as_eager(
        attention, {heads(sizes[0]), heads(sizes[1]), heads(sizes[1]), random_tensor({sizes[0], sizes[1]})}, kLongSum);
  }
}

TEST_P(Layers, RecurrentLayersAndCellsAgree) {
  namespace nn = torch::nn;
  nn::LSTM lstm(nn::LSTMOptions(7, 17).num_layers(2).bidirectional(true).batch_first(true));
  nn::GRU gru(nn::GRUOptions(7, 33).bias(false));
  nn::RNN rnn(nn::RNNOptions(7, 15).nonlinearity(torch::kReLU));
  nn::LSTMCell lstm_cell(7, 65);
  nn::GRUCell gru_cell(7, 3);
  const Function layers = [&](const Tensors& x) {
    const auto [outputs, state] = lstm(x[0]);
    const auto [gru_outputs, gru_state] = gru(x[0], x[1]);
    return Tensors{outputs,
                   std::get<0>(state),
                   std::get<1>(state),
                   gru_outputs,
                   gru_state,
                   std::get<0>(rnn(x[0])),
                   std::get<1>(lstm_cell(x[0][0])),
                   gru_cell(x[0][1])};
  };
  expect_generated_as_eager(layers, {random_tensor({3, 5, 7}), random_tensor({1, 5, 33})}, kLongSum);
}

TEST_P(Layers, RecurrentLayersAgreeWhereTheirUnitsFallIntoGroups) {
  namespace nn = torch::nn;
  nn::LSTM lstm(nn::LSTMOptions(7, 96).bidirectional(true));
  nn::GRU gru(nn::GRUOptions(7, 256));
  const Function layers = [&](const Tensors& x) {
    const auto [outputs, state] = lstm(x[0]);
    return Tensors{outputs, std::get<1>(state), std::get<0>(gru(x[0], x[1]))};
  };
  for (const std::int64_t batch : {1, 3})
    expect_generated_as_eager(layers, {random_tensor({3, batch, 7}), random_tensor({1, batch, 256})}, kLongSum);
}

TEST_P(Layers, ABatchNormGoesIntoTheFiltersOnlyWhereNothingElseSeesTheConvolution) {
  torch::nn::Conv2d convolution(torch::nn::Conv2dOptions(5, 17, 3));
  torch::nn::BatchNorm2d norm(17);
  norm->eval();
  const Function layers = [&](const Tensors& x) {
    const at::Tensor absorbed = norm(convolution(x[0]));
    const at::Tensor seen = convolution(x[0] * 2);
    return Tensors{absorbed, norm(seen), seen};
  };
  Generated fast(layers, {random_tensor({2, 5, 6, 7})});
  for (const at::Tensor& changed : {norm->running_mean, norm->running_var, norm->weight, norm->bias}) {
    changed.uniform_(0.5, 2);
    fast.expect_as_eager({random_tensor({2, 5, 6, 7})}, kLongSum);
  }
}

TEST_P(Layers, GridSamplingAgrees) {
  const Function samples = [](const Tensors& x) {
    Tensors results;
    for (const std::int64_t padding : {0, 1, 2}) {
      for (const bool aligns : {false, true}) {
        results.push_back(at::grid_sampler(x[0], x[1], 0, padding, aligns));
        results.push_back(at::grid_sampler(x[0].select(2, 0), x[1].select(1, 0).narrow(-1, 0, 2), 0, padding, aligns));
      }
    }
    return results;
  };
  expect_generated_as_eager(samples, {random_tensor({2, 3, 1, 5, 7}), random_tensor({2, 2, 3, 19, 3})}, kLongSum);
}

TEST_P(Layers, IndexingAndMovementAgree) {
  const Function moves = [](const Tensors& x) {
    const at::Tensor indices = x[1].abs() % 17;
    return Tensors{at::embedding(x[0][0], indices),
                   x[0].index({torch::indexing::Slice(), indices - 17, indices}),
                   x[0].gather(2, indices.expand({3, 5, 7})),
                   at::cat({x[0], x[0].exp().flip(2)}, 2).roll(3, 1),
                   at::pad(x[0], {2, 3, 1, 0}, "reflect"),
                   at::constant_pad_nd(x[0], {-1, 2, 3, 0}, 4),
                   at::upsample_bilinear2d(x[0].unsqueeze(0), {20, 47}, false),
                   at::einsum("bij,bkj->kib", {x[0], x[0]})};
  };
  expect_generated_as_eager(moves, {random_tensor({3, 17, 33}), random_tensor({5, 7}, at::kLong)}, kLongSum);
}

}  // namespace
}  // namespace kiln::testing
