#include "compiler/lower/program.h"

#include <cstring>
#include <deque>

#include "compiler/codegen/target.h"
#include "compiler/compile.h"
#include "runtime/plan/executable.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/plan.h"
#include "runtime/record/recorder.h"
#include "tests/compiler/agreement.h"
#include "tests/compiler/fenced_memory.h"

// Runs recordings below the wrapper, where a test can leave out a pass or place the buffers itself.
namespace kiln::testing {
namespace {

constexpr double kModelRoundings = 512;

/// Takes contiguous inputs. The rest of its tensors are weights.
struct SmallModel {
  std::string name;
  Tensors inputs;
  Function function;
};

std::vector<SmallModel> small_models() {
  const auto weights = [](at::IntArrayRef sizes) { return random_tensor(sizes) / 8; };
  std::vector<SmallModel> models;
  for (const std::int64_t size : {1, 15, 17, 65}) {
    const std::string suffix = " of " + std::to_string(size);
    models.push_back(
        {"pointwise" + suffix,
         {random_tensor({size, 3}), random_tensor({3 * size}, at::kByte), random_tensor({size}, at::kBool)},
         [](const Tensors& x) {
           return Tensors{at::where(x[2], x[0].t().exp(), x[1].view({3, -1}).flip(1)).contiguous(),
                          x[1].slice(0, 0, x[1].size(0), 3) + x[2], x[0].softmax(0), x[1].sum()};
         }});
    models.push_back({"products" + suffix,
                      {random_tensor({size, 19}), random_tensor({19, size})},
                      [w = weights({size, 19}), b = weights({size})](const Tensors& x) {
                        return Tensors{at::linear(x[0], w, b).relu() + x[0].mm(x[1]), x[1].mm(x[0]) / 8};
                      }});
    models.push_back({"convolutions" + suffix,
                      {random_tensor({1, 3, 9, 11})},
                      [stem = weights({size, 3, 3, 3}), depthwise = weights({size, 1, 3, 3}),
                       dense = weights({5, size, 3, 3})](const Tensors& x) {
                        const at::Tensor y = at::conv2d(at::conv2d(x[0], stem).relu(), depthwise, {}, 1,
                                                        at::IntArrayRef{1}, 1, depthwise.size(0));
                        return Tensors{at::max_pool2d(at::conv2d(y, dense, {}, 1, at::IntArrayRef{1}), 3, 2, 1)};
                      }});
  }
  for (const std::int64_t width : {1, 15, 65}) {
    models.push_back({"writes at indices and ragged sums of " + std::to_string(width),
                      {random_tensor({21, width}), random_tensor({33}, at::kLong)},
                      [](const Tensors& x) {
                        const at::Tensor index = x[1].abs();
                        const at::Tensor rows = x[0].index_select(0, index.flip(0));
                        const at::Tensor offsets = at::arange(4) * 11;
                        return Tensors{x[0].index_add(0, index, rows), rows.cumsum(0),
                                       std::get<0>(at::embedding_bag(x[0], index, offsets, false, /*mode=*/2))};
                      }});
  }
  models.push_back({"attention", {random_tensor({17}, at::kLong)}, [table = random_tensor({21, 20})](const Tensors& x) {
                      const at::Tensor y = at::layer_norm(at::embedding(table, x[0].abs()), {20}).view({1, 17, 2, 10});
                      const at::Tensor heads = y.transpose(1, 2);
                      return Tensors{at::scaled_dot_product_attention(heads, heads, heads, {}, 0, true)};
                    }});
  models.push_back(
      {"repeats, writes and a long sum", {random_tensor({128, 257})}, [w = weights({257})](const Tensors& x) {
         static_cast<void>(x[0].cos());
         const at::Tensor first = x[0] * w.exp();
         const at::Tensor second = x[0] * w.exp();
         first.slice(1, 1, 200, 3).neg_();
         return Tensors{at::cat({first, second}, 1), (first - second).square().mean()};
       }});
  models.push_back({"Winograd", {random_tensor({1, 35, 21, 19})}, [w = weights({33, 35, 3, 3}) / 2](const Tensors& x) {
                      return Tensors{at::conv2d(x[0], w, {}, 1, at::IntArrayRef{1}).relu()};
                    }});
  models.push_back(
      {"Winograd in whole tiles", {random_tensor({2, 32, 8, 24})}, [w = weights({32, 32, 3, 3}) / 2](const Tensors& x) {
         const auto layer = [&](const at::Tensor& y) { return at::conv2d(y, w, {}, 1, at::IntArrayRef{1}).relu(); };
         return Tensors{layer(layer(x[0]) / 2)};
       }});
  models.push_back({"a deep product", {random_tensor({9, 6144})}, [w = weights({70, 6144}) / 16](const Tensors& x) {
                      return Tensors{at::linear(x[0], w)};
                    }});
  models.push_back({"long attention by hand", {random_tensor({2, 803, 5})}, [](const Tensors& x) {
                      return Tensors{(x[0].matmul(x[0].mT()) / 4).softmax(-1).matmul(x[0])};
                    }});
  for (const std::int64_t units : {5, 64}) {
    const Tensors gru{weights({3 * units, 3}), weights({3 * units, units}), weights({3 * units, 3}),
                      weights({3 * units, units})};
    const Tensors lstm{weights({4 * units, 3}), weights({4 * units, units})};
    const at::Tensor batch_sizes = torch::tensor({7, 7, 2, 1, 1, 1, 1, 1});
    models.push_back({"recurrent layers of " + std::to_string(units),
                      {random_tensor({3, 7, 3}), random_tensor({2, 7, units})},
                      [=](const Tensors& x) {
                        const auto [outputs, state] = at::gru(x[0], x[1], gru, false, 1, 0, false, true, false);
                        const auto [rows, hidden, cell] =
                            at::lstm(x[0].view({21, 3}), batch_sizes, x[1].split(1), lstm, false, 1, 0, false, false);
                        return Tensors{outputs, state, rows, hidden, cell};
                      }});
  }
  return models;
}

record::Findings record(const SmallModel& model) {
  record::Recorder recorder(model.inputs, {});
  Tensors outputs;
  recorder.run([&] { outputs = model.function(model.inputs); });
  record::Findings recorded = recorder.finish(outputs);
  EXPECT_EQ(recorded.refusal, "");
  return recorded;
}

/// Runs a recording's kernels, those that pack weights included, with each buffer in fenced memory of its own.
class FencedProgram {
 public:
  explicit FencedProgram(const record::Findings& recorded) : recorded_(recorded) {
    compiler::Compilation compiled =
        compiler::compile(recorded.recording, {.tuning = {codegen::host_target()}, .without_pass = "fold_constants"});
    output_storages_ = std::move(compiled.output_storages);
    program_ = std::move(compiled.main.program);
    code_ = std::move(compiled.main.kernels);
  }

  [[nodiscard]] Tensors run(const Tensors& inputs, bool against_the_end) const {
    const std::vector<runtime::Anchor> anchors = runtime::find_anchors(recorded_.recording);
    const runtime::CallArguments call{inputs, recorded_.captures};
    std::deque<FencedMemory> memory;
    runtime::Frame frame;
    for (const lower::Buffer& buffer : program_.buffers) {
      frame.data.push_back(memory.emplace_back(buffer.bytes.fixed(), against_the_end).data());
      if (buffer.kind == lower::Buffer::Kind::Source)
        std::memcpy(frame.data.back(), call.tensor(anchors[buffer.place]).const_data_ptr(), buffer.bytes.fixed());
    }
    runtime::Region region;
    for (const lower::Step& step : program_.steps) {
      EXPECT_FALSE(std::holds_alternative<lower::AtenStep>(step));
      if (const auto* compute = std::get_if<lower::ComputeStep>(&step)) region.add(*compute, {});
      if (const auto* loop = std::get_if<lower::LoopStep>(&step))
        region.add(*loop, std::vector<runtime::StepInfo>(loop->body.size()));
    }
    region.run(frame, code_, 1);

    Tensors outputs;
    for (const ir::ValueId id : recorded_.recording.trace.outputs) {
      const ir::ObservedValue& value = recorded_.recording.values[id];
      char* data =
          frame.data[program_.outputs[std::ranges::find(output_storages_, value.storage) - output_storages_.begin()]];
      outputs.push_back(torch::from_blob(data + value.layout.offset * size_of(value.dtype), value.layout.sizes,
                                         value.layout.strides, static_cast<at::ScalarType>(value.dtype))
                            .clone());
    }
    return outputs;
  }

 private:
  const record::Findings& recorded_;
  std::vector<ir::StorageId> output_storages_;
  lower::Program program_;
  std::vector<codegen::MachineCode> code_;
};

KILN_TEST_ON_EACH_CPU(Programs);

TEST_P(Programs, KernelsStayWithinTheirInputOutputAndScratchBuffers) {
  for (const SmallModel& model : small_models()) {
    SCOPED_TRACE(model.name);
    const record::Findings recorded = record(model);
    const FencedProgram program(recorded);
    for (const bool against_the_end : {false, true}) {
      const Tensors inputs = renewed(model.inputs);
      expect_agreement(program.run(inputs, against_the_end), model.function(inputs), kModelRoundings);
    }
  }
}

TEST(Loops, ALongOneCanBeStoppedBetweenItsTurns) {
  const torch::NoGradGuard no_grad;
  const Tensors weights{random_tensor({512, 1}), random_tensor({512, 512}) / 64};
  const SmallModel model{
      "", {random_tensor({4, 32, 1})}, [&](const Tensors& x) {
        const at::Tensor steps = x[0].repeat({200, 1, 1});
        const at::Tensor state = at::zeros({1, 32, 512});
        return Tensors{std::get<1>(at::rnn_tanh(steps, state, weights, false, 1, 0, false, false, false))};
      }};
  const record::Findings recorded = record(model);
  const runtime::Plan plan(recorded.recording, {.memory = runtime::make_plan_memory()});
  ASSERT_TRUE(plan.op_counts().aten.empty());
  // Before and after the loop there are only two chances.
  int chances = 0;
  const auto stop_at_the_third = [&] {
    if (++chances == 3) throw std::runtime_error("stopped");
  };
  EXPECT_THROW(static_cast<void>(plan.run(model.inputs, recorded.captures, 0, {}, stop_at_the_third)),
               std::runtime_error);
}

TEST(Passes, LeavingOutAnyOneKeepsTheInterpretersResult) {
  const torch::NoGradGuard no_grad;
  torch::manual_seed(0);
  for (const SmallModel& model : small_models()) {
    const record::Findings recorded = record(model);
    const Tensors inputs = renewed(model.inputs);
    const Tensors expected =
        runtime::interpret(recorded.recording.trace, inputs, recorded.captures).value_or(Tensors());
    // Plans that are alive share their equal kernels, which saves compiling them again.
    std::deque<runtime::Plan> plans;
    for (const char* pass :
         {"", "dead_code", "block_attention", "split_reductions", "common_subexpressions", "fold_constants"}) {
      SCOPED_TRACE(model.name + " without " + pass);
      const runtime::PlanSettings settings{.memory = runtime::make_plan_memory(), .without_pass = pass};
      const runtime::Plan& plan = plans.emplace_back(recorded.recording, settings);
      EXPECT_TRUE(plan.op_counts().aten.empty());
      expect_agreement(plan.run(inputs, recorded.captures, 0).outputs, expected, kModelRoundings);
    }
  }
}

}  // namespace
}  // namespace kiln::testing
