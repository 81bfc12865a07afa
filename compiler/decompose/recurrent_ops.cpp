#include <algorithm>
#include <span>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"
#include "compiler/decompose/packed_sequences.h"

namespace kiln::decompose {
namespace {

/// The hidden state, and for an LSTM the cell state after it.
using CellState = std::vector<Value>;
using Cell = ir::Recurrence::Cell;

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

/// What one layer gives in one direction.
struct Sweep {
  /// The hidden states, laid out as the inputs are.
  Value outputs;
  /// [parts, batch, units].
  Value last_state;
};

/// `inputs` are [steps, batch, features], or else `packed`. `weights` are the input's and the hidden state's, and then
/// their biases, if any.
Sweep sweep(Cell cell, std::span<const Value> weights, Value inputs, const std::optional<PackedSequences>& packed,
            Value initial, bool backwards) {
  const bool has_biases = weights.size() > 2;
  // The inputs' share of every step is one product.
  const Value projected = linear(inputs, weights[0], has_biases ? std::optional(weights[2]) : std::nullopt);
  const Value bias = has_biases ? weights[3] : constant(inputs.graph(), 0.0, inputs.dtype(), {projected.size(-1)});
  std::vector<Value> operands{initial, projected, weights[1], bias};
  support_only(std::ranges::count(operands, inputs.dtype(), &Value::dtype) == std::ssize(operands));
  const Size steps = packed ? packed->batch_sizes().count() : inputs.size(0);
  Sizes shape = initial.shape();
  shape.insert(shape.begin(), steps + 1);

  if (packed) {
    operands.insert(operands.end(), {packed->rows_by_step(backwards), packed->batch_sizes()});
    const Value states = make(ir::Recurrence{cell}, shape, operands);
    return {packed->after_each_row(select(states, 1, 0), backwards), packed->after_each_sequence(states)};
  }
  const Value states = make(ir::Recurrence{cell, backwards}, shape, operands);
  return {slice(select(states, 1, 0), 0, backwards ? steps : 1, steps, backwards ? -1 : 1), select(states, 0, steps)};
}

Decomposition all_steps(Cell cell) {
  return [cell](OpCall& c) {
    support_only(!c.flag("train") || c.real("dropout") == 0);
    const std::int64_t directions = c.flag("bidirectional") ? 2 : 1;
    const std::int64_t sweeps = c.integer("num_layers") * directions;
    const std::int64_t per_sweep = c.flag("has_biases") ? 4 : 2;
    const std::vector<Value> parameters = c.tensors("params");
    const CellState initial = initial_state(c);
    Value sequence = c.tensor(c.has("batch_sizes") ? "data" : "input");
    if (c.flag("batch_first")) sequence = transpose(sequence, 0, 1);
    // An LSTM with projections has more parameters.
    support_only(std::ssize(parameters) == sweeps * per_sweep && !initial.empty());
    const Sizes state_shape{sweeps, c.has("batch_sizes") ? initial[0].size(1) : sequence.size(1),
                            parameters[1].size(1)};
    support_only(sequence.rank() == (c.has("batch_sizes") ? 2 : 3) && std::ranges::all_of(initial, [&](Value part) {
                   return part.dtype() == sequence.dtype() && agree(part.shape(), state_shape);
                 }));
    std::optional<PackedSequences> packed;
    if (c.has("batch_sizes")) packed.emplace(c, sequence.size(0), state_shape[1]);

    std::vector<std::vector<Value>> last_states(initial.size());
    std::vector<Value> layer_outputs;
    for (std::int64_t i = 0; i < sweeps; ++i) {
      CellState state;
      for (const Value& all_layers : initial)
        state.push_back(reshape(slice(all_layers, 0, i, 1), {1, state_shape[1], state_shape[2]}));
      const auto [outputs, last] = sweep(cell, std::span(parameters).subspan(i * per_sweep, per_sweep), sequence,
                                         packed, concat(state, 0), i % directions == 1);
      layer_outputs.push_back(outputs);
      for (std::size_t part = 0; part < state.size(); ++part) last_states[part].push_back(slice(last, 0, part, 1));
      if (std::ssize(layer_outputs) < directions) continue;
      // A loop keeps its states in an order that suits only itself.
      sequence = directions == 1 ? stored(outputs) : concat(layer_outputs, -1);
      layer_outputs.clear();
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
