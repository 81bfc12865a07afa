#include "runtime/api/compact.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <array>
#include <map>

#include "compiler/decompose/op_table.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/panels.h"
#include "compiler/passes/encoded_product.h"
#include "runtime/api/decoding_traces.h"
#include "runtime/api/saved_state.h"
#include "runtime/engine/layer_names.h"
#include "runtime/plan/precision.h"

namespace kiln::runtime {
namespace {

/// How an op reads a weight.
enum class Role : std::uint8_t { Rows, Columns, Table, Filters, Other };

/// An LSTM with projections has an odd number of tensors for each layer, and ATen runs it in full precision.
bool has_projections(const ir::TraceNode& lstm) {
  const auto given = [&](std::string_view name) {
    return std::ranges::find(lstm.arguments, name, &ir::NamedArgument::name)->value.value;
  };
  const std::int64_t passes =
      std::get<std::int64_t>(given("num_layers")) * (std::get<bool>(given("bidirectional")) ? 2 : 1);
  return std::ssize(std::get<ir::Argument::List>(given("params"))) / passes % 2 == 1;
}

Role role_in(const ir::TraceNode& node, std::string_view argument) {
  using enum Role;
  static const std::map<std::pair<std::string_view, std::string_view>, Role> roles{
      {{"linear", "weight"}, Rows},     {{"t", "self"}, Rows},           {{"lstm", "params"}, Rows},
      {{"gru", "params"}, Rows},        {{"rnn_tanh", "params"}, Rows},  {{"rnn_relu", "params"}, Rows},
      {{"addmm", "mat2"}, Columns},     {{"mm", "mat2"}, Columns},       {{"matmul", "other"}, Columns},
      {{"embedding", "weight"}, Table}, {{"conv1d", "weight"}, Filters}, {{"conv2d", "weight"}, Filters},
      {{"conv3d", "weight"}, Filters}};
  const std::string_view name = decompose::table_name(node.op);
  if (name == "_transformer_encoder_layer_fwd" || name == "_native_multi_head_attention")
    return argument.starts_with("norm") ? Other : Rows;
  if (name == "lstm" && has_projections(node)) return Other;
  const auto row = roles.find({name, argument});
  return row == roles.end() || node.op.ends_with("_") ? Other : row->second;
}

/// Runs the kernels that pack a weight for a plan, so that a compact file gives the same results as its wrapper.
class Encoder {
 public:
  at::Tensor operator()(const at::Tensor& matrix, const ir::WordFormat& format) {
    // The tiles of every narrower CPU divide this one's.
    const ir::Target widest{.vector_bytes = 64, .vector_registers = 32};
    const std::int64_t width = std::min(passes::widest_tile(format, widest), ir::round_up(matrix.size(0), 16));
    const ir::Shape shape{ir::ceil_div(matrix.size(0), width),
                          ir::ceil_div(matrix.size(1), format.group) * words_in_group(format), width};
    auto& plan = plans_[{matrix.size(0), matrix.size(1), bits_of(format.encoding), format.group}];
    if (!plan) plan = std::make_unique<Plan>(recording_for(matrix, format, shape), PlanSettings{.memory = memory_});
    PlanResult result = plan->run({&matrix, 1}, {}, 0);
    ir::check(result.status == PlanResult::Status::Done, "a weight could not be encoded");
    return std::move(result.outputs.front());
  }

 private:
  static ir::Recording recording_for(const at::Tensor& matrix, const ir::WordFormat& format, const ir::Shape& shape) {
    ir::TraceNode node{std::string(decompose::kEncodeWeight),
                       {{"matrix", {ir::ValueRef{0}}}, {"bits", {bits_of(format.encoding)}}, {"group", {format.group}}},
                       {ir::Argument{ir::ValueRef{1}}}};
    return {.trace = {.inputs = {0}, .nodes = {std::move(node)}, .outputs = {1}, .value_count = 2},
            .values = {{ir::DType::Float32, {matrix.sizes().vec(), matrix.strides().vec()}, 0},
                       {ir::DType::Int32, {shape, {shape[1] * shape[2], shape[2], 1}}, 1}},
            .storages = {{0, static_cast<std::int64_t>(matrix.nbytes())}, {-1, 4 * shape[0] * shape[1] * shape[2]}},
            .nodes = {ir::ObservedNode()}};
  }

  std::shared_ptr<PlanMemory> memory_ = make_plan_memory();
  std::map<std::array<std::int64_t, 4>, std::unique_ptr<Plan>> plans_;
};

using TensorKey = const c10::TensorImpl*;

/// For each tensor that the traces read, the one role that all its uses agree on. A table may also be an output layer.
std::map<TensorKey, Role> find_roles(const serialize::State& state) {
  std::map<TensorKey, Role> roles;
  for (const auto& guarded : state.traces) {
    std::map<ir::ValueId, TensorKey> captured;
    for (const ir::Capture& capture : guarded->trace.captures)
      captured[capture.value] = state.tensors[capture.tensor].tensor.unsafeGetTensorImpl();
    const auto note = [&](ir::ValueId value, Role role) {
      if (!captured.contains(value)) return;
      Role& known = roles.try_emplace(captured.at(value), role).first->second;
      const bool is_tied = std::min(known, role) == Role::Rows && std::max(known, role) == Role::Table;
      if (known != role) known = is_tied ? Role::Rows : Role::Other;
    };
    for (const ir::TraceNode& node : guarded->trace.nodes) {
      // A cast, as autocast makes, has the role of what it is used for.
      const auto* cast =
          node.op.starts_with("aten::to.dtype") ? std::get_if<ir::ValueRef>(&node.arguments[0].value.value) : nullptr;
      if (cast != nullptr && captured.contains(cast->id)) {
        for_each_value(node.results[0], [&](ir::ValueId result) { captured[result] = captured.at(cast->id); });
        continue;
      }
      for (const ir::NamedArgument& argument : node.arguments)
        for_each_value(argument.value, [&](ir::ValueId value) { note(value, role_in(node, argument.name)); });
    }
    for (const ir::ValueId output : guarded->trace.outputs) note(output, Role::Other);
  }
  return roles;
}

std::optional<EncodedWeight> encoded(const at::Tensor& weight, Role role, ir::Encoding encoding, Encoder& encoder) {
  const bool channels_last = !weight.is_contiguous();
  if (role == Role::Other || (role == Role::Filters ? weight.dim() < 3 : weight.dim() != 2) || weight.numel() == 0 ||
      widened(static_cast<ir::DType>(weight.scalar_type())) != ir::DType::Float32 ||
      (channels_last && (role != Role::Filters || !weight.movedim(1, -1).is_contiguous()))) {
    return std::nullopt;
  }
  const std::int64_t column_dim = role == Role::Columns ? 1 : 0;
  const std::int64_t columns = weight.size(column_dim);
  const auto format = format_for(role == Role::Table ? std::min(encoding, ir::Encoding::Int8) : encoding, columns,
                                 weight.numel() / columns, role == Role::Filters ? weight.size(1) : 0);
  if (!format) return std::nullopt;
  const at::Tensor matrix = weight.detach().movedim(column_dim, 0).movedim(1, -1).reshape({columns, -1});
  return EncodedWeight{
      encoder(matrix.to(at::kFloat).contiguous(), *format), *format, weight.sizes().vec(), column_dim, channels_last,
      static_cast<ir::DType>(weight.scalar_type())};
}

}  // namespace

void make_compact(serialize::State& state) {
  if (state.options.precision == Precision::Full)
    throw Error("A compact file stores the weights in the model's precision, but it was compiled without one.");
  if (state.traces.empty())
    throw Error("A compact file runs only from its traces, but " + state.name +
                " has none. Call it once before saving.");
  const c10::NoGradGuard no_grad;
  std::map<TensorKey, Role> roles = find_roles(state);
  for (const at::Tensor& spared : spared_weights(state.options, weights_of(state.tensors)))
    roles.erase(spared.unsafeGetTensorImpl());

  Encoder encoder;
  std::map<TensorKey, std::optional<EncodedWeight>> weights;
  std::vector<const EncodedWeight*> by_row(state.tensors.size());
  for (std::size_t row = 0; row < state.tensors.size(); ++row) {
    const serialize::TableEntry& entry = state.tensors[row];
    const auto role = roles.find(entry.tensor.unsafeGetTensorImpl());
    // A buffer or a constant may be state that a trace writes through a view.
    if (role == roles.end() || (entry.kind != serialize::TableEntry::Kind::Parameter && !entry.tensor.requires_grad()))
      continue;
    const auto [known, is_new] = weights.try_emplace(role->first);
    if (is_new) known->second = encoded(entry.tensor, role->second, encoding_of(state.options.precision), encoder);
    if (const std::optional<EncodedWeight>& weight = known->second) by_row[row] = &*weight;
  }
  for (std::size_t row = 0; row < by_row.size(); ++row) {
    if (by_row[row] != nullptr) state.tensors[row].tensor = by_row[row]->panels;
  }

  for (auto& guarded : state.traces) {
    auto compact = std::make_shared<ir::GuardedTrace>(*guarded);
    std::map<ir::ValueId, const EncodedWeight*> captured;
    for (const ir::Capture& capture : compact->trace.captures) {
      if (by_row[capture.tensor] != nullptr) captured[capture.value] = by_row[capture.tensor];
    }
    add_decoding(compact->trace, captured);
    compact->differentiable = false;
    guarded = std::move(compact);
  }
  state.original.reset();
}

void refuse_if_compact(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces, const std::string& purpose) {
  for (const auto& guarded : traces) {
    if (std::ranges::count(guarded->trace.nodes, decompose::kDecodeWeight, &ir::TraceNode::op) > 0)
      throw Error("The file is compact, so it lacks the full weights that " + purpose + " needs.");
  }
}

void check_new_options(const serialize::State& state, const Options& saved) {
  if (state.options.precision != saved.precision || state.options.full_precision != saved.full_precision)
    refuse_if_compact(state.traces, "another precision");
}

}  // namespace kiln::runtime
