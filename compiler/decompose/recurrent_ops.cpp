
#include <utility>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// Every time step becomes steps of the plan. Past this many, compiling them would take longer than it saves.
constexpr std::int64_t kMostTimeSteps = 4096;

/// The hidden state, and for an LSTM the cell state after it.
using CellState = std::vector<Value>;
/// Takes the input's and the hidden state's projections, each with its bias.
using Cell = std::function<CellState(Value from_input, Value from_hidden, const CellState& state)>;

Value gate(Value gates, std::int64_t index, const CellState& state) {
  const Size width = state.back().size(-1);
  return slice(gates, -1, index * width, width);
}

CellState lstm_cell(Value from_input, Value from_hidden, const CellState& state) {
  const Value gates = from_hidden + from_input;
  const Value cell =
      sigmoid(gate(gates, 1, state)) * state[1] + sigmoid(gate(gates, 0, state)) * tanh(gate(gates, 2, state));
  return {sigmoid(gate(gates, 3, state)) * tanh(cell), cell};
}

CellState gru_cell(Value from_input, Value from_hidden, const CellState& state) {
  const auto opening = [&](std::int64_t index) {
    return sigmoid(gate(from_hidden, index, state) + gate(from_input, index, state));
  };
  const Value candidate = tanh(gate(from_input, 2, state) + opening(0) * gate(from_hidden, 2, state));
  return {(state[0] - candidate) * opening(1) + candidate};
}

Cell plain_cell(Value (*activation)(Value)) {
  return [activation](Value from_input, Value from_hidden, const CellState&) {
    return CellState{activation(from_hidden + from_input)};
  };
}

CellState initial_state(const OpCall& call) {
  return call.is_tensor("hx") ? CellState{call.tensor("hx")} : call.tensors("hx");
}

/// Has one kernel compute all of a state, whose parts share most of their work.
CellState stored_together(CellState state) {
  if (state.size() == 1) return state;
  const Value all = stored(transpose(ir::stack(state), 0, 1));
  for (std::int64_t part = 0; part < std::ssize(state); ++part) state[part] = select(all, 1, part);
  return state;
}

Decomposition one_step(const Cell& cell) {
  return [cell](OpCall& c) {
    const CellState state = initial_state(c);
    return stored_together(cell(linear(c.tensor("input"), c.tensor("w_ih"), c.optional_tensor("b_ih")),
                                linear(state[0], c.tensor("w_hh"), c.optional_tensor("b_hh")), state));
  };
}

struct CellWeights {
  Value input;
  Value hidden;
  std::optional<Value> input_bias;
  std::optional<Value> hidden_bias;
};

/// Into how many groups to cut the hidden units. A task takes one group from its product through its cell, so a time
/// step has one barrier, and a thread's share of the weights stays in its cache. A large batch shares out better by
/// rows.
Size unit_groups(const OpCall& call, Value hidden) {
  constexpr std::int64_t kLargeBatch = 64;
  constexpr std::int64_t kEnoughGroups = 4;
  const std::int64_t lanes = call.target().lanes(hidden.dtype());
  const std::int64_t units = hidden.size(1).typical() >= kEnoughGroups * 4 * lanes ? 4 * lanes : 2 * lanes;
  const bool is_small = call.batch_varies() || hidden.size(0).typical() < kLargeBatch;
  return is_small && hidden.size(1) % units == 0 ? hidden.size(1) / units : 1;
}

/// Runs one layer in one direction over `inputs`, [time, batch, features], and leaves its last state in `state`.
Value scan(const OpCall& call, const Cell& cell, const CellWeights& weights, Value inputs, bool backwards,
           CellState& state) {
  const Size batch = inputs.size(1);
  const Size width = state[0].size(1);
  const Size groups = unit_groups(call, state[0]);
  const Size units = width / groups;
  // From [rows, gates * width] to [groups, rows, gates * units], and back where there is one gate.
  const auto grouped = [&](Value x) {
    const Size gates = x.size(1) / width;
    return reshape(permute(reshape(x, {x.size(0), gates, groups, units}), {2, 0, 1, 3}),
                   {groups, x.size(0), gates * units});
  };
  const auto ungrouped = [&](Value x) { return reshape(transpose(x, 0, 1), {batch, width}); };

  // The inputs' share of every step is one product.
  const Value projected = linear(inputs, weights.input, weights.input_bias);
  const Value hidden_weights = grouped(transpose(weights.hidden, 0, 1));
  const auto hidden_bias =
      weights.hidden_bias ? std::optional(grouped(unsqueeze(*weights.hidden_bias, 0))) : std::nullopt;
  const std::int64_t steps = inputs.size(0).fixed();
  std::vector<Value> outputs(steps, inputs);
  for (Value& part : state) part = grouped(part);
  for (std::int64_t i = 0; i < steps; ++i) {
    const std::int64_t time = backwards ? steps - 1 - i : i;
    const ir::StripScope strip(call.graph(), groups == 1 ? std::nullopt : std::optional(groups));
    const Value product = matrix_product(ungrouped(state[0]), hidden_weights);
    state = stored_together(
        cell(grouped(select(projected, 0, time)), scale_and_shift(product, std::nullopt, hidden_bias), state));
    outputs[time] = unsqueeze(ungrouped(state[0]), 0);
  }
  for (Value& part : state) part = ungrouped(part);
  return concat(outputs, 0);
}

Decomposition all_steps(const Cell& cell) {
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
      const auto own = parameters.begin() + i * per_scan;
      const CellWeights weights =
          per_scan == 4 ? CellWeights{own[0], own[1], own[2], own[3]} : CellWeights{own[0], own[1]};
      CellState state;
      for (const Value& all_layers : initial) state.push_back(select(all_layers, 0, i));
      layer_outputs.push_back(scan(c, cell, weights, sequence, i % directions == 1, state));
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
      {"rnn_tanh", all_steps(plain_cell(tanh))},
      {"rnn_relu", all_steps(plain_cell(relu))},
      {"lstm_cell", one_step(lstm_cell)},
      {"gru_cell", one_step(gru_cell)},
      {"rnn_tanh_cell", one_step(plain_cell(tanh))},
      {"rnn_relu_cell", one_step(plain_cell(relu))},
  };
}

}  // namespace kiln::decompose
