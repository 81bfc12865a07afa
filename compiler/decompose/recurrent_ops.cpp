#include <algorithm>
#include <array>
#include <span>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"
#include "compiler/decompose/packed_sequences.h"
#include "compiler/ir/loops.h"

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

/// One layer of an LSTM in one direction, as it runs when it trains.
Results lstm_layer(OpCall& call) {
  std::vector<Value> weights{call.tensor("weight0"), call.tensor("weight1")};
  if (call.flag("has_biases")) weights.insert(weights.end(), {call.tensor("weight2"), call.tensor("weight3")});
  const Value initial = ir::concat({unsqueeze(call.tensor("hx_"), 0), unsqueeze(call.tensor("cx_"), 0)}, 0);
  const auto [outputs, last] = sweep(lstm_cell, weights, call.tensor("input"), {}, initial, call.flag("reverse"));
  return {stored(outputs), select(last, 0, 0), select(last, 0, 1)};
}

/// The gates of all steps follow from the saved outputs by one product. So only the cell states, which take no product,
/// and the gradients go step by step.
Results lstm_layer_gradients(OpCall& call) {
  const Size steps = call.tensor("input").size(0);
  const auto in_turn = [&](Value x) { return call.flag("reverse") ? slice(x, 0, steps - 1, steps, -1) : x; };
  const Value inputs = in_turn(call.tensor("input"));
  const Value first_hidden = call.tensor("hx_");
  const Value of_inputs = call.tensor("weight1");
  const Value of_hidden = call.tensor("weight2");
  const Value hidden = slice(ir::concat({unsqueeze(first_hidden, 0), in_turn(call.tensor("output"))}, 0), 0, 0, steps);
  const auto bias = [&](std::string_view name) {
    return call.flag("has_biases") ? call.optional_tensor(name) : std::nullopt;
  };
  const Value gates =
      in_turn(linear(call.tensor("input"), of_inputs, bias("weight3"))) + linear(hidden, of_hidden, bias("weight4"));
  const CellState like_state{first_hidden};
  const Value input_gate = stored(sigmoid(gate(gates, 0, like_state)));
  const Value forget_gate = stored(sigmoid(gate(gates, 1, like_state)));
  const Value candidate = stored(tanh(gate(gates, 2, like_state)));
  const Value output_gate = stored(sigmoid(gate(gates, 3, like_state)));

  const Value cell = carry(call.tensor("cx_tmp"), steps);
  const Value cells =
      scan(cell, mul_add(at_turn(cell, forget_gate), cell, at_turn(cell, input_gate) * at_turn(cell, candidate)));
  const Value squashed = stored(tanh(slice(cells, 0, 1, steps)));
  const Value cells_before = stored(slice(cells, 0, 0, steps));

  const auto given = [&](std::string_view name, const Sizes& shape) {
    return call.has(name) ? reshape(call.tensor(name), shape) : constant(call.graph(), 0.0, inputs.dtype(), shape);
  };
  const Value is_last = equal(index_along(call.graph(), squashed.shape(), 0), steps - 1);
  const Value from_outputs =
      in_turn(given("grad_output", squashed.shape())) + where(is_last, given("grad_hy", cell.shape()), 0);

  // The state is [batch, 5, units]: the gradients of the four gates, and then that of the cell state before them.
  const Size batch = cell.size(0);
  const Size units = cell.size(1);
  const Value state = carry(pad(unsqueeze(given("grad_cy", cell.shape()), 1), {0, 4, 0}, {0, 0, 0}, 0.0), steps);
  const auto now = [&](Value rows) { return at_turn(state, rows, /*backwards=*/true); };
  const auto to_hidden = [&](Value one) {
    return matrix_product(reshape(slice(one, 1, 0, 4), {batch, 4 * units}), of_hidden);
  };
  const auto [i, f, g, o, t] =
      std::array{now(input_gate), now(forget_gate), now(candidate), now(output_gate), now(squashed)};
  const Value dh = now(from_outputs) + to_hidden(state);
  const Value dc = mul_add(dh * o, 1 - t * t, select(state, 1, 4));
  const Value next = ir::stack(
      {dc * g * i * (1 - i), dc * now(cells_before) * f * (1 - f), dc * i * (1 - g * g), dh * t * o * (1 - o), dc * f});
  const Value states = scan(state, stored(transpose(next, 0, 1)));

  const Value of_gates =
      stored(reshape(slice(slice(states, 0, steps, steps, -1), 2, 0, 4), {steps * batch, 4 * units}));
  const auto of_weights = [&](Value x) {
    return matrix_product(transpose(of_gates, 0, 1), reshape(x, {steps * batch, x.size(-1)}));
  };
  const Value of_bias = sum(of_gates, {0});
  const Value first = select(states, 0, steps);
  return {in_turn(reshape(matrix_product(of_gates, of_inputs), inputs.shape())),
          of_weights(inputs),
          of_weights(hidden),
          of_bias,
          of_bias,
          to_hidden(first),
          select(first, 1, 4)};
}

}  // namespace

OpTable recurrent_ops() {
  return {
      {"lstm", all_steps(lstm_cell)},
      {"mkldnn_rnn_layer", lstm_layer},
      {"mkldnn_rnn_layer_backward", lstm_layer_gradients},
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
