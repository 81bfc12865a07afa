#include <deque>

#include "compiler/codegen/jit.h"
#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "compiler/passes/attention_blocks.h"
#include "runtime/plan/region.h"
#include "tests/compiler/agreement.h"
#include "tests/compiler/fenced_memory.h"

// Sizes that are formulas, from their arithmetic to the kernels that take them.
namespace kiln::testing {
namespace {

using ir::ScalarOp;
using ir::Size;
using ir::Value;

/// A batch that was 3 when it was recorded, and a length that was 9.
struct TwoSymbols {
  ir::Symbols symbols{std::array{ir::Symbol{"batch", 1, 64, 3}, ir::Symbol{"length", 1, 512, 9}},
                      std::array<std::int64_t, 2>{3, 9},
                      {false, false}};
  Size batch = symbols.symbol(0);
  Size length = symbols.symbol(1);

  [[nodiscard]] bool serve(std::array<std::int64_t, 2> values) const {
    return ir::SizeValues(symbols, values).are_served();
  }
};

class Formulas : public ::testing::Test, protected TwoSymbols {};

TEST_F(Formulas, OneSizeReachedInTwoWaysIsTheSame) {
  EXPECT_TRUE((batch + 1) * (length + 2) - 2 == batch * length + 2 * batch + length);
  EXPECT_TRUE(batch * (length + 2) * 64 / (length + 2) == 64 * batch);
  EXPECT_TRUE((length - 1) / 2 / 2 == (length + 3) / 4 - 1);
  EXPECT_TRUE((6 * length + 4) / 4 == length + 1 + length / 2);
  EXPECT_FALSE(batch * 3 == length);
}

TEST_F(Formulas, TheyComeToWhatIntegersWould) {
  const auto compute = [](Size b, Size n) {
    return ir::Sizes{(n - 7 * b) / 3, (n + 5) % b, ceil_div(n, ceil_div(n, 48)), max(n - 20, b),
                     min(n, 2 * b) * (n / -4)};
  };
  const ir::Sizes formulas = compute(batch, length);
  for (const std::array<std::int64_t, 2> values : {std::array<std::int64_t, 2>{2, 2}, {3, 9}, {64, 5}, {7, 511}}) {
    ir::SizeValues sizes(symbols, values);
    ASSERT_TRUE(sizes.are_served());
    const ir::Sizes expected = compute(values[0], values[1]);
    for (std::size_t i = 0; i < formulas.size(); ++i) EXPECT_EQ(sizes(formulas[i]), expected[i].fixed()) << i;
  }
}

TEST_F(Formulas, ABranchOnASizeLimitsTheSizesThatAreServed) {
  EXPECT_FALSE(generally_at_most(length, 16));
  EXPECT_TRUE(serve({3, 16}));
  EXPECT_FALSE(serve({1, 9}));
  EXPECT_FALSE(serve({65, 9}));
  EXPECT_TRUE(length < 16);
  EXPECT_TRUE(serve({3, 15}));
  EXPECT_FALSE(serve({3, 16}));
  EXPECT_THROW(static_cast<void>(length.fixed()), ir::NeedsFixedSymbols);
}

TEST_F(Formulas, SizesThatOverflowAreNotServed) {
  const Size cube = length * length * length;
  const Size huge = cube * cube * cube;
  const std::array<std::int64_t, 2> values{2, 512};
  ir::SizeValues sizes(symbols, values);
  ASSERT_TRUE(sizes.are_served());
  sizes(huge);
  EXPECT_FALSE(sizes.are_served());
}

/// Compiles `build` once, for an input of [batch, length, 19], and runs it at many sizes in fenced memory.
void expect_as_aten_at_all_sizes(const std::function<Value(Value)>& build, const Function& reference) {
  constexpr std::int64_t kWidth = 19;
  const TwoSymbols open;
  ir::Graph graph;
  const ir::Sizes shape{open.batch, open.length, kWidth};
  const Value input = reshape(make(graph, {ir::Source{}, ir::DType::Float32, {count_of(shape)}, {}}), shape);
  graph.outputs = {storable(build(input)).id()};
  const ir::Target target = codegen::host_target();
  const lower::Program general = lower::lower(compiler::optimize(graph, {target}, "fold_constants").main, target);
  std::vector<const lower::Kernel*> kernels;
  kernels.reserve(general.kernels.size());
  for (const lower::Kernel& kernel : general.kernels) kernels.push_back(&kernel);
  const std::vector<codegen::MachineCode> code = codegen::compile_kernels(kernels, target, 1);

  for (const std::int64_t length : {2, 3, 4, 5, 6, 7, 11, 13, 15, 16, 17, 33, 49, 65, 100}) {
    const std::array values{2 + length % 3, length};
    ir::SizeValues sizes(open.symbols, values);
    ASSERT_TRUE(sizes.are_served()) << to_text(open.symbols);
    const lower::Program program = specialize(general, sizes);
    const at::Tensor x = random_tensor({values[0], length, kWidth}) / 2;
    std::deque<FencedMemory> memory;
    runtime::Frame frame;
    for (const lower::Buffer& buffer : program.buffers) {
      frame.data.push_back(memory.emplace_back(buffer.bytes.fixed(), /*against_the_end=*/length != 7).data());
      if (buffer.kind == lower::Buffer::Kind::Source) std::memcpy(frame.data.back(), x.const_data_ptr(), x.nbytes());
    }
    runtime::Region region;
    for (const lower::Step& step : program.steps) region.add(std::get<lower::ComputeStep>(step), {});
    region.run(frame, code, 1);
    const at::Tensor expected = reference({x}).front().contiguous();
    EXPECT_TRUE(agree(torch::from_blob(frame.data[program.outputs[0]], expected.sizes()), expected, 64)) << length;
  }
}

KILN_TEST_ON_EACH_CPU(Ranges);

TEST_P(Ranges, ProductsStayWithinTheirBuffersWhereRowsColumnsAndDepthVary) {
  expect_as_aten_at_all_sizes([](Value x) { return matmul(x, transpose(x, 1, 2)); },
                              [](const Tensors& x) { return Tensors{x[0].bmm(x[0].mT())}; });
  expect_as_aten_at_all_sizes([](Value x) { return matmul(transpose(x, 1, 2), x) / x.size(1); },
                              [](const Tensors& x) { return Tensors{x[0].mT().bmm(x[0]) / x[0].size(1)}; });
}

TEST_P(Ranges, ReductionsAndPaddingStayWithinTheirBuffers) {
  expect_as_aten_at_all_sizes(
      [](Value x) {
        const Value y = pad_row_major(transpose(x, 1, 2), {0, 0, 1}, {0, 0, round_up(x.size(1), 4) - x.size(1)}, -1.0);
        return y - reduce(ScalarOp::Add, y, {2}) / 8;
      },
      [](const Tensors& x) {
        const at::Tensor y = at::constant_pad_nd(x[0].mT(), {1, (4 - x[0].size(1) % 4) % 4}, -1);
        return Tensors{y - y.sum(2, true) / 8};
      });
}

TEST_P(Ranges, AttentionStaysWithinItsBlocks) {
  expect_as_aten_at_all_sizes(
      [](Value x) {
        const Value weights = pointwise(ScalarOp::Exp, {matmul(x, transpose(x, 1, 2))});
        return matmul(weights / reduce(ScalarOp::Add, weights, {2}), x);
      },
      [](const Tensors& x) { return Tensors{x[0].bmm(x[0].mT()).softmax(2).bmm(x[0])}; });
}

}  // namespace
}  // namespace kiln::testing
