#include <algorithm>
#include <span>
#include <utility>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// Every time step becomes steps of the plan. Past this many, compiling them would take longer than it saves.
constexpr std::int64_t kMostTimeSteps = 4096;

/// The hidden state, and for an LSTM the cell state after it.
using CellState = std::vector<Value>;
using Cell = ir::TimeStep::Cell;

Value gate(Value gates, std::int64_t index, const CellState& state) {
  const Size width = state.back().size(-1);
  return slice(gates, -1, index * width, width);
}

Value lstm_cell(Value from_input, Value from_hidden, const CellState& state) {
  const Value gates = from_hidden + from_input;
  const Value cell =
      sigmoid(gate(gates, 1, state)) * state[1] + sigmoid(gate(gates, 0, state)) * tanh(gate(gates, 2, state));
  // One kernel computes both parts, which share most of their work.
  return stored(transpose(ir::stack({sigmoid(gate(gates, 3, state)) * tanh(cell), cell}), 0, 1));
}

Value gru_cell(Value from_input, Value from_hidden, const CellState& state) {
  const auto opening = [&](std::int64_t index) {
    return sigmoid(gate(from_hidden, index, state) + gate(from_input, index, state));
  };
  const Value candidate = tanh(gate(from_input, 2, state) + opening(0) * gate(from_hidden, 2, state));
  return unsqueeze((state[0] - candidate) * opening(1) + candidate, 1);
}

template <Value (*activation)(Value)>
Value plain_cell(Value from_input, Value from_hidden, const CellState& /*state*/) {
  return unsqueeze(activation(from_hidden + from_input), 1);
}

CellState initial_state(const OpCall& call) {
  return call.is_tensor("hx") ? CellState{call.tensor("hx")} : call.tensors("hx");
}

CellState parts_along(Value state, std::int64_t dim) {
  CellState parts;
  for (std::int64_t part = 0; part < state.size(dim); ++part) parts.push_back(select(state, dim, part));
  return parts;
}

Decomposition one_step(Cell cell) {
  return [cell](OpCall& c) {
    const CellState state = initial_state(c);
    return parts_along(cell(linear(c.tensor("input"), c.tensor("w_ih"), c.optional_tensor("b_ih")),
                            linear(state[0], c.tensor("w_hh"), c.optional_tensor("b_hh")), state),
                       1);
  };
}

/// Runs one layer in one direction over `inputs`, [time, batch, features], and leaves its last state in `state`.
/// `weights` are the input's and the hidden state's, and then their biases, if any.
Value scan(Cell cell, std::span<const Value> weights, Value inputs, bool backwards, CellState& state) {
  const bool has_biases = weights.size() > 2;
  // The inputs' share of every step is one product.
  const Value projected = linear(inputs, weights[0], has_biases ? std::optional(weights[2]) : std::nullopt);
  const std::int64_t steps = inputs.size(0).fixed();
  std::vector<Value> outputs(steps, inputs);
  for (std::int64_t i = 0; i < steps; ++i) {
    const std::int64_t time = backwards ? steps - 1 - i : i;
    std::vector<Value> operands = state;
    operands.insert(operands.end(), {select(projected, 0, time), weights[1]});
    if (has_biases) operands.push_back(weights[3]);
    support_only(std::ranges::count(operands, inputs.dtype(), &Value::dtype) == std::ssize(operands));
    state = parts_along(make(ir::TimeStep{cell}, {state.size(), inputs.size(1), state[0].size(1)}, operands), 0);
    outputs[time] = unsqueeze(state[0], 0);
  }
  return concat(outputs, 0);
}

Decomposition all_steps(Cell cell) {
  return [cell](OpCall& c) {
    support_only(!c.flag("train") || c.real("dropout") == 0);
    const std::int64_t directions = c.flag("bidirectional") ? 2 : 1;
    const std::int64_t scans = c.integer("num_layers") * directions;
    const std::int64_t per_scan = c.flag("has_biases") ? 4 : 2;
    const std::vector<Value> parameters = c.tensors("params");
    Value sequence = c.flag("batch_first") ? transpose(c.tensor("input"), 0, 1) : c.tensor("input");
    // An LSTM with projections has more parameters.
    support_only(std::ssize(parameters) == scans * per_scan && scans * sequence.size(0) <= kMostTimeSteps);

    const CellState initial = initial_state(c);
    std::vector<std::vector<Value>> last_states(initial.size());
    std::vector<Value> layer_outputs;
    for (std::int64_t i = 0; i < scans; ++i) {
      const auto weights = std::span(parameters).subspan(i * per_scan, per_scan);
      CellState state;
      for (const Value& all_layers : initial) state.push_back(select(all_layers, 0, i));
      layer_outputs.push_back(scan(cell, weights, sequence, i % directions == 1, state));
      for (std::size_t part = 0; part < state.size(); ++part) last_states[part].push_back(unsqueeze(state[part], 0));
      if (std::ssize(layer_outputs) == directions) sequence = concat(std::exchange(layer_outputs, {}), 2);
    }
    std::vector<Value> results{c.flag("batch_first") ? transpose(sequence, 0, 1) : sequence};
    for (const auto& part : last_states) results.push_back(concat(part, 0));
    return results;
  };
}

}  // namespace

OpTable recurrent_ops() {
  return {
      {"lstm", all_steps(lstm_cell)},
      {"gru", all_steps(gru_cell)},
      {"rnn_tanh", all_steps(plain_cell<tanh>)},
      {"rnn_relu", all_steps(plain_cell<relu>)},
      {"lstm_cell", one_step(lstm_cell)},
      {"gru_cell", one_step(gru_cell)},
      {"rnn_tanh_cell", one_step(plain_cell<tanh>)},
      {"rnn_relu_cell", one_step(plain_cell<relu>)},
  };
}

}  // namespace kiln::decompose
