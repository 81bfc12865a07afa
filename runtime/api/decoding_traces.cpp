#include "runtime/api/decoding_traces.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <utility>

#include "compiler/decompose/op_table.h"
#include "compiler/ir/panels.h"

namespace kiln::runtime {
namespace {

using ir::Argument;
using ir::ValueRef;
using Expressions = std::vector<ir::Expression>;

/// A product in pieces cannot take its epilogue, so only a very large matrix is cut.
constexpr std::int64_t kMostDecodedElements = 4 << 20;
constexpr std::int64_t kElementsInAPiece = 1 << 20;

ir::Expression fixed(std::int64_t size) { return {.kind = ir::Expression::Kind::Constant, .value = size}; }

Expressions fixed(at::IntArrayRef sizes) {
  Expressions all;
  for (const std::int64_t size : sizes) all.push_back(fixed(size));
  return all;
}

class DecodingWriter {
 public:
  DecodingWriter(ir::Trace& trace, const std::map<ir::ValueId, const EncodedWeight*>& weights)
      : trace_(&trace), weights_(&weights) {}

  void add(ir::TraceNode node) {
    if (const EncodedWeight* table = node.op == "aten::embedding" ? weight_in(node.arguments[0].value) : nullptr)
      return add_decoding(*table, node.arguments[0].value, node.arguments[1].value, node.results[0]);
    const EncodedWeight* matrix = node.op == "aten::linear" ? weight_in(node.arguments[1].value) : nullptr;
    if (matrix != nullptr && matrix->size[0] * matrix->size[1] > kMostDecodedElements)
      return add_in_pieces(node, *matrix);
    for (ir::NamedArgument& argument : node.arguments) decode_within(argument.value);
    trace_->nodes.push_back(std::move(node));
  }

 private:
  [[nodiscard]] const EncodedWeight* weight_in(const Argument& argument) const {
    const auto* ref = std::get_if<ValueRef>(&argument.value);
    return ref != nullptr && weights_->contains(ref->id) ? weights_->at(ref->id) : nullptr;
  }

  Argument new_value(Expressions sizes) {
    if (!trace_->sizes.empty()) trace_->sizes.push_back(std::move(sizes));
    return {ValueRef{trace_->value_count++}};
  }

  void decode_within(Argument& argument) {
    if (auto* list = std::get_if<Argument::List>(&argument.value)) {
      for (Argument& item : *list) decode_within(item);
    } else if (const EncodedWeight* weight = weight_in(argument)) {
      const Argument panels = std::exchange(argument, new_value(fixed(weight->size)));
      add_decoding(*weight, panels, {}, argument);
    }
  }

  void add_decoding(const EncodedWeight& weight, const Argument& panels, const Argument& rows, const Argument& result) {
    Argument::List size;
    for (const std::int64_t one : weight.size) size.push_back({one});
    trace_->nodes.push_back({std::string(decompose::kDecodeWeight),
                             {{"panels", panels},
                              {"bits", {bits_of(weight.format.encoding)}},
                              {"group", {weight.format.group}},
                              {"size", {size}},
                              {"column_dim", {weight.column_dim}},
                              {"channels_last", {weight.channels_last}},
                              {"dtype", {std::string(name_of(weight.dtype))}},
                              {"rows", rows}},
                             {result}});
  }

  /// `sizes` are the result's.
  Argument add_narrow(const Argument& whole, std::int64_t start, const ir::Shape& sizes) {
    Argument part = new_value(fixed(sizes));
    trace_->nodes.push_back({"aten::narrow",
                             {{"self", whole}, {"dim", {std::int64_t{0}}}, {"start", {start}}, {"length", {sizes[0]}}},
                             {part}});
    return part;
  }

  void add_in_pieces(const ir::TraceNode& linear, const EncodedWeight& whole) {
    const std::int64_t width = whole.panels.size(2);
    const std::int64_t step = std::max<std::int64_t>(kElementsInAPiece / whole.size[1] / width, 1) * width;
    Argument::List pieces;
    for (std::int64_t first = 0; first < whole.size[0]; first += step) {
      EncodedWeight weight = whole;
      const std::int64_t columns = weight.size[0] = std::min(step, whole.size[0] - first);
      ir::TraceNode piece = linear;
      const Argument panels = add_narrow(linear.arguments[1].value, first / width,
                                         {(columns + width - 1) / width, whole.panels.size(1), width});
      piece.arguments[1].value = new_value(fixed(weight.size));
      add_decoding(weight, panels, {}, piece.arguments[1].value);
      if (piece.arguments.size() > 2 && std::holds_alternative<ValueRef>(piece.arguments[2].value.value))
        piece.arguments[2].value = add_narrow(linear.arguments[2].value, first, {columns});
      Expressions sizes =
          trace_->sizes.empty() ? Expressions(1) : trace_->sizes[std::get<ValueRef>(linear.results[0].value).id];
      sizes.back() = fixed(columns);
      piece.results = {pieces.emplace_back(new_value(std::move(sizes)))};
      trace_->nodes.push_back(std::move(piece));
    }
    trace_->nodes.push_back({"aten::cat", {{"tensors", {pieces}}, {"dim", {std::int64_t{-1}}}}, linear.results});
  }

  ir::Trace* trace_;
  const std::map<ir::ValueId, const EncodedWeight*>* weights_;
};

}  // namespace

void add_decoding(ir::Trace& trace, const std::map<ir::ValueId, const EncodedWeight*>& weights) {
  for (const auto& [value, weight] : weights) {
    if (!trace.sizes.empty()) trace.sizes[value] = fixed(weight->panels.sizes());
  }
  DecodingWriter writer(trace, weights);
  for (ir::TraceNode& node : std::exchange(trace.nodes, {})) writer.add(std::move(node));
}

}  // namespace kiln::runtime
