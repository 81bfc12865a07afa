#pragma once

#include <gtest/gtest.h>
#include <kiln/error.h>
#include <torch/torch.h>

#include <sstream>
#include <string>

#include "serialize/file.h"

namespace kiln::serialize {

inline ir::Argument value(ir::ValueId id) { return {ir::ValueRef{id}}; }

/// `relu(linear(x, weight, bias))` on a [2, 3] input, with the table's first two rows as the weights.
inline ir::GuardedTrace sample_trace() {
  using Kind = ir::Tree::Kind;
  return {
      .signature = {.arguments = {.kind = Kind::Call, .keys = {{"x"}}, .children = {{.kind = Kind::Tensor}}},
                    .inputs = {{ir::DType::Float32, {2, 3}, {3, 1}}},
                    .training = {false, true}},
      .trace = {.inputs = {0},
                .captures = {{1, 0}, {2, 1}},
                .nodes = {{"aten::linear", {{"input", value(0)}, {"weight", value(1)}, {"bias", value(2)}}, {value(3)}},
                          {"aten::relu", {{"self", value(3)}}, {value(4)}, false}},
                .outputs = {4},
                .value_count = 5},
      .differentiable = true};
}

inline State sample_state(ir::GuardedTrace trace = sample_trace()) {
  using Kind = TableEntry::Kind;
  return {.options = {.frozen_weights = true, .threads = 3, .max_plans = 7},
          .name = "Net",
          .training = {false, true},
          .tensors = {{Kind::Parameter, "fc.weight", torch::linspace(-1, 1, 12).view({4, 3}).clone().requires_grad_()},
                      {Kind::Parameter, "fc.bias", torch::linspace(0, 1, 4)},
                      {Kind::Buffer, "steps", torch::tensor(5)},
                      {Kind::NonPersistentBuffer, "mask", torch::tensor({true, false})},
                      {Kind::Constant, "constant0", torch::arange(3, torch::kFloat64)}},
          .traces = {std::make_shared<const ir::GuardedTrace>(std::move(trace))}};
}

inline State state_of(const NamedTensors& buffers) {
  State state;
  for (const auto& [name, tensor] : buffers) state.tensors.push_back({TableEntry::Kind::Buffer, name, tensor});
  return state;
}

inline std::string repeated(std::string_view part, std::size_t count) {
  std::string whole;
  while (count-- > 0) whole += part;
  return whole;
}

inline std::string bytes_of(const State& state) {
  std::ostringstream stream;
  save(state, stream);
  return stream.str();
}

inline State load_bytes(const std::string& bytes, const LoadOptions& options = {}) {
  std::istringstream stream(bytes);
  return load(stream, options);
}

inline void expect_same_state(const State& actual, const State& expected) {
  EXPECT_EQ(actual.name, expected.name);
  EXPECT_EQ(actual.training, expected.training);
  ASSERT_EQ(actual.traces.size(), expected.traces.size());
  for (std::size_t i = 0; i < actual.traces.size(); ++i) EXPECT_TRUE(*actual.traces[i] == *expected.traces[i]);
  ASSERT_EQ(actual.tensors.size(), expected.tensors.size());
  for (std::size_t i = 0; i < actual.tensors.size(); ++i) {
    const auto& [kind, name, tensor] = expected.tensors[i];
    const at::Tensor& loaded = actual.tensors[i].tensor;
    SCOPED_TRACE(name);
    EXPECT_EQ(actual.tensors[i].name, name);
    EXPECT_EQ(actual.tensors[i].kind, kind);
    EXPECT_EQ(loaded.scalar_type(), tensor.scalar_type());
    EXPECT_EQ(loaded.strides(), tensor.strides());
    EXPECT_EQ(loaded.requires_grad(), tensor.requires_grad());
    EXPECT_TRUE(loaded.equal(tensor));
  }
}

template <typename Exception = FormatError, typename Action>
::testing::AssertionResult fails_saying(const std::string& part, const Action& action) {
  try {
    action();
  } catch (const Exception& error) {
    if (std::string(error.what()).find(part) != std::string::npos) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "expected \"" << part << "\" in: " << error.what();
  }
  return ::testing::AssertionFailure() << "expected an error that says \"" << part << "\"";
}

}  // namespace kiln::serialize
