#include <cmath>
#include <limits>

#include "tests/compiler/agreement.h"

namespace kiln::testing {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

/// The type and first line of what `call` throws, or nothing.
std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const c10::Error& error) {
    return std::string(typeid(error).name()) + ": " + error.msg();
  } catch (const std::exception& error) {
    return std::string(typeid(error).name()) + ": " + error.what();
  }
  return {};
}

void expect_eagers_error(Generated& fast, const Function& function, const Tensors& inputs) {
  const std::string expected = error_of([&] { function(inputs); });
  EXPECT_NE(expected, "");
  EXPECT_EQ(error_of([&] { fast(inputs); }), expected);
}

KILN_TEST_ON_EACH_CPU(Edges);

TEST_P(Edges, NanAndInfinitiesAnywhereInARowReduceAsInEager) {
  const Function reductions = [](const Tensors& x) {
    const auto [largest, place] = at::max_pool2d_with_indices(x[0].unsqueeze(0), 3, 2, 1);
    Tensors results{at::max_pool2d(x[0].unsqueeze(0), 2),
                    at::avg_pool2d(x[0].unsqueeze(0), 2),
                    largest,
                    place,
                    x[0].max(),
                    x[0].argmin()};
    for (const std::int64_t dim : {0, 1}) {
      results.insert(results.end(), {x[0].amax(dim), x[0].amin(dim), x[0].argmax(dim), x[0].softmax(dim),
                                     x[0].log_softmax(dim), x[0].logsumexp(dim)});
    }
    return results;
  };
  constexpr std::int64_t kSize = 37;
  Generated fast(reductions, {random_tensor({kSize, kSize})});
  for (const double edge : {std::nan(""), kInfinite, -kInfinite, -0.0}) {
    SCOPED_TRACE(edge);
    // The diagonal puts it in every lane of the body and the tail, and the second one makes ties.
    at::Tensor x = -random_tensor({kSize, kSize}).abs();
    x.diagonal().fill_(edge);
    fast.expect_as_eager({x});
    x.diagonal(17).fill_(edge);
    x.diagonal(-1).fill_(-edge);
    fast.expect_as_eager({x});
    fast.expect_as_eager({torch::full_like(x, edge)});
  }
}

TEST_P(Edges, IntegerDivisionHasEagersSignsAndNeverTraps) {
  const Function divisions = [](const Tensors& x) {
    return Tensors{x[0].div(x[1], "floor"), x[0].div(x[1], "trunc"), x[0].remainder(x[1]), x[0].fmod(x[1])};
  };
  for (const at::ScalarType dtype : {at::kLong, at::kInt, at::kChar}) {
    SCOPED_TRACE(c10::toString(dtype));
    const at::Tensor numerators = torch::tensor({7, -7, 6, -6, 0}, dtype).repeat(7);
    const at::Tensor divisors = torch::tensor({2, -2, 3, -3, 1, -1, 100}, dtype).repeat(5);
    Generated fast(divisions, {numerators, torch::ones_like(divisors)});
    fast.expect_as_eager({numerators, divisors});

    for (const std::int64_t place : {0, 34}) {
      const at::Tensor with_zero = divisors.clone();
      with_zero[place] = 0;
      expect_eagers_error(fast, divisions, {numerators, with_zero});
    }

    // Eager itself traps on some of these, so the wrapped quotient and the remainder are spelled out.
    const at::Tensor lowest = torch::ones_like(numerators).bitwise_left_shift(8 * numerators.element_size() - 1);
    const at::Tensor zeros = torch::zeros_like(lowest);
    expect_agreement(fast({lowest, zeros - 1}), {lowest, lowest, zeros, zeros}, 0);
  }
}

TEST_P(Edges, BytesWrapInADifferenceBeforeItsNormIsTaken) {
  const Function distance = [](const Tensors& x) { return Tensors{at::pairwise_distance(x[0], x[1]) * 2}; };
  Compiled fast = compile(distance, {.strict = true});
  const Tensors inputs{random_tensor({3, 9}, at::kByte), random_tensor({3, 9}, at::kByte)};
  fast->run(renewed(inputs));
  expect_agreement(fast->run(inputs), distance(inputs), 8);
  EXPECT_EQ(explain(fast).compiled_calls, 2);
}

TEST_P(Edges, ALongMeanDoesNotDrift) {
  Generated fast([](const Tensors& x) { return Tensors{x[0].mean(), x[0].view({-1, 2}).mean(0)}; },
                 {torch::zeros({1 << 25})});
  expect_agreement(fast({torch::full({1 << 25}, 0.1)}), {torch::full({}, 0.1), torch::full({2}, 0.1)}, 0.1);
}

TEST_P(Edges, NoiseFarFromZeroIsMeasuredAsWellAsEagerDoes) {
  const Function statistics = [](const Tensors& x) {
    return Tensors{x[0].var(), x[0].var(1), x[0].var(0), at::layer_norm(x[0], {1000}), at::group_norm(x[0], 4)};
  };
  const at::Tensor x = random_tensor({64, 1000}) + 1e5;
  const Tensors got = Generated(statistics, renewed({x}))({x});
  const Tensors eager = statistics({x});
  const Tensors exact = statistics({x.to(at::kDouble)});
  for (std::size_t i = 0; i < got.size(); ++i) {
    const auto error = [&](const at::Tensor& result) { return (result - exact[i]).abs().max().item<double>(); };
    EXPECT_LE(error(got[i]), 2 * error(eager[i]) + 1e-7) << "output " << i;
  }
}

TEST_P(Edges, AnIndexOutOfRangeRaisesEagersErrorAndTheWrapperStillWorks) {
  const at::Tensor table = random_tensor({50, 9});
  const std::vector<Function> lookups{
      [&](const Tensors& x) { return Tensors{at::embedding(table, x[0])}; },
      [&](const Tensors& x) { return Tensors{table.index({x[0]}) + 1}; },
      [&](const Tensors& x) { return Tensors{table.gather(0, x[0].unsqueeze(1)).sum()}; },
  };
  for (const Function& lookup : lookups) {
    for (const std::int64_t count : {5, 200'001}) {
      Generated fast(lookup, {torch::randint(50, {count}, at::kLong)});
      for (const std::int64_t wrong : {std::int64_t{50}, std::int64_t{-51}, std::int64_t{1} << 40}) {
        const at::Tensor indices = torch::randint(50, {count}, at::kLong);
        indices[wrong < 0 ? 0 : count - 1] = wrong;
        expect_eagers_error(fast, lookup, {indices});
      }
      fast.expect_as_eager({torch::randint(50, {count}, at::kLong)}, 1000);
    }
  }
}

TEST_P(Edges, AnIndexOutOfRangeIsAnErrorEvenWhereItsResultIsUnused) {
  const Function lookup = [](const Tensors& x) {
    static_cast<void>(x[0].index_select(0, x[1]));
    return Tensors{x[0] + 1};
  };
  Generated fast(lookup, {random_tensor({4}), torch::tensor({3})});
  expect_eagers_error(fast, lookup, {random_tensor({4}), torch::tensor({4})});
}

TEST_P(Edges, TensorsWithoutDimensionsOrWithoutElementsAgree) {
  expect_generated_as_eager(
      [](const Tensors& x) {
        return Tensors{x[0].exp() + x[1], x[0].sum(), x[0].softmax(0), x[1].argmax(), at::stack({x[0], x[0]})};
      },
      {random_tensor({}), random_tensor({}, at::kLong)});
  expect_generated_as_eager(
      [](const Tensors& x) {
        return Tensors{x[0].exp() + x[1], x[0].sum(1), x[0].matmul(x[1].t()), at::cat({x[0], x[1]}) * 2};
      },
      {random_tensor({0, 3}), random_tensor({1, 3})});
}

TEST_P(Edges, AReductionOfNoElementsGivesItsIdentity) {
  const Function reductions = [](const Tensors& x) {
    return Tensors{x[0].sum(1) + x[1], x[0].prod(1) * x[1], x[0].mean(), x[0].mm(x[0].t()) + x[1]};
  };
  Compiled fast = compile(reductions, {.strict = true});
  const Tensors inputs{random_tensor({3, 0}), random_tensor({3})};
  fast->run(renewed(inputs));
  expect_agreement(fast->run(inputs), reductions(inputs), 0);
  EXPECT_EQ(explain(fast).compiled_calls, 2);
}

TEST_P(Edges, AWhollyMaskedRowOfAttentionIsAsInEager) {
  const Function attention = [](const Tensors& x) {
    const at::Tensor bias = torch::zeros({17, 17}).masked_fill(~x[1], -kInfinite);
    return Tensors{at::scaled_dot_product_attention(x[0], x[0], x[0], x[1]),
                   at::scaled_dot_product_attention(x[0], x[0], x[0], bias),
                   (x[0].matmul(x[0].mT()) + bias).softmax(-1).matmul(x[0])};
  };
  const Tensors inputs{random_tensor({2, 3, 17, 8}), random_tensor({17, 17}, at::kBool)};
  inputs[1][0] = false;
  inputs[1][16] = false;
  Generated(attention, renewed(inputs)).expect_as_eager(inputs, 128);
}

TEST(HugeTensors, IndicesPastThirtyOneBitsDoNotWrap) {
  const torch::NoGradGuard no_grad;
  constexpr std::int64_t kColumns = (1 << 16) + 3;
  constexpr std::int64_t kRows = (1 << 15) + 1;
  static_assert(kRows * kColumns > std::int64_t{1} << 31);
  const Function table = [](const Tensors& x) { return Tensors{x[0] + x[1]}; };
  const Tensors inputs{random_tensor({kRows, 1}, at::kByte), random_tensor({kColumns}, at::kByte)};
  const at::Tensor sums = Generated(table, renewed(inputs))(inputs)[0];
  for (const std::int64_t row : {std::int64_t{0}, kRows / 2, kRows - 3, kRows - 2, kRows - 1})
    EXPECT_TRUE(agree(sums[row], inputs[0][row] + inputs[1], 0));

  const Function reads = [](const Tensors& x) {
    return Tensors{x[0].select(1, -1) + 1, x[0].view(-1).index({x[1] % 7 - 7}), x[0].slice(1, 0, {}, 999).amax(0)};
  };
  Generated(reads, {sums, random_tensor({33}, at::kLong)}).expect_as_eager({sums, random_tensor({33}, at::kLong)});
}

}  // namespace
}  // namespace kiln::testing
